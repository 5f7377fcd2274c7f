"""Large float64 data for which float32's steps are too coarse, found by running the function.

That sees through matrix products and loops, which `phases.py` cannot follow. It has to compile, so
it is kept to data such as time stamps.
"""

from collections.abc import Callable

import jax
import numpy as np

from optax_ext.checks import PyTree
from optax_ext.compiling import Traced, compiled, run_compiled
from optax_ext.objectives.dataflow import Call

_LARGE = 2.0**16  # From here on, float32 has steps of about 0.01 or more.
# Of one such step, as a share of the effect of another row's value. For a straight line, that is
# the rounding that `data.py` allows.
_MOST_EFFECT = 0.125
_SAMPLE = 1024


def check_coarseness(call: Call) -> None:
    if jax.enable_x64.value:
        return
    stride = max(1, (call.count or 1) // _SAMPLE)
    for leaf, label in call.used_numpy_data():
        if leaf.dtype != np.float64 or leaf.ndim == 0 or not call.is_at_hand:
            continue
        rows = leaf[::stride]
        rounded = rows.astype(np.float32)
        is_coarse = (np.abs(rows) >= _LARGE) & (rounded != rows)
        if not is_coarse.any():
            continue
        # The float32 number on the other side of each, and the columns filled from a single row.
        beyond = np.nextafter(rounded, np.where(rows > rounded, np.inf, -np.inf).astype("f"))
        filled = [np.where(is_coarse.any(axis=0), rounded[i], rounded) for i in (0, len(rows) // 2)]
        variants = [rounded, np.where(is_coarse, beyond, rounded), *filled]
        given, *changed = (_outputs_with(call, stride, leaf, variant) for variant in variants)
        with np.errstate(all="ignore"):
            step, *others = (np.sqrt(np.nansum((each - given) ** 2)) for each in changed)
        if step > _MOST_EFFECT * max(others) > 0:
            raise ValueError(
                f"The loss reads {label} more finely than float32 holds it, which is in steps of "
                f"up to {np.spacing(np.nanmax(np.abs(rounded))):.3g}. Subtract an offset or reduce "
                "the phase in NumPy, or use float64. If it does not matter, pass "
                "`.astype(np.float32)`."
            )


def _outputs_with(call: Call, stride: int, leaf: np.ndarray, rows: np.ndarray) -> np.ndarray:
    weights, data, context = call.arguments
    # A weight that starts at zero would hide the data that it multiplies.
    weights = jax.tree.map(lambda w: np.where(np.asarray(w) == 0, np.ones_like(w), w), weights)
    data = jax.tree.map(lambda x: rows if x is leaf else x[::stride] if stride > 1 else x, data)
    run: Callable[..., PyTree] = run_compiled if call.count is None else _run_each
    with jax.ensure_compile_time_eval():  # The caller may be inside a trace.
        results = run(call.function, weights, data, *context)
    return np.hstack([np.ravel(x) for x in jax.tree.leaves(results)]).astype(float)


@compiled
def _run_each(function: Traced, weights: PyTree, data: PyTree, *context: PyTree) -> PyTree:
    return jax.vmap(lambda row: function(weights, row, *context))(data)
