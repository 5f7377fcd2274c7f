"""Gives a plain Optax factory checked arguments, a compiled step and a float32 state."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, ParamSpec

import jax
import numpy as np
import optax
from jax.tree_util import Partial

from optax_ext.checks import PyTree, Scalar, check_range, real_arrays
from optax_ext.compiling import as_pytree, compiled, traced
from optax_ext.vectors import working_dtype

Arguments = ParamSpec("Arguments")
type Rate = Scalar | optax.Schedule

_NON_NEGATIVE, _POSITIVE = (0, math.inf, "[)"), (0, math.inf, "()")
_DECAY, _SHRINKING, _GROWING = (0, 1, "[)"), (0, 1, "(]"), (1, math.inf, "[)")

# An argument's name means the same in every rule.
_RANGES: dict[str, tuple[float, float, str]] = {
    **dict.fromkeys(["learning_rate", "eps", "eps_root", "kappa", "tolerated_rise"], _NON_NEGATIVE),
    **dict.fromkeys(["initial_accumulator_value", "initial_rms", "initial_scale"], _NON_NEGATIVE),
    **dict.fromkeys(["momentum", "decay", "rho", "b1", "b2", "phi", "theta"], _DECAY),
    **dict.fromkeys(["min_step_size", "max_step_size", "power"], _POSITIVE),
    "weight_decay": _NON_NEGATIVE,
    "eta_minus": _SHRINKING,
    "eta_plus": _GROWING,
    "p": (0, math.inf, "(]"),
}


def checked[**Arguments](factory: Callable[Arguments, Any]) -> Callable[Arguments, Any]:
    """The same factory, which first checks that each number is in the range for its name."""

    @functools.wraps(factory)
    def build(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Any:
        signature = inspect.signature(factory)
        for name, value in signature.bind(*arguments, **keywords).arguments.items():
            is_schedule = name == "learning_rate" and callable(value)
            is_left_out = value is None and signature.parameters[name].default is None
            if name in _RANGES and not is_schedule and not is_left_out:
                check_range(name, value, *_RANGES[name])
        return factory(*arguments, **keywords)

    return build


def rule[**Arguments](
    factory: Callable[Arguments, optax.GradientTransformation],
) -> Callable[Arguments, optax.GradientTransformationExtraArgs]:
    """The factory, `checked`, with an `update` that is compiled and works in at least float32."""

    @functools.wraps(factory)
    def build(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Any:
        checked(factory)(*arguments, **keywords)
        given = inspect.signature(factory).bind(*arguments, **keywords).arguments
        dynamic = {
            name: traceable(value)
            for name, value in given.items()
            if isinstance(value, jax.Array) or (name == "learning_rate" and callable(value))
        }
        call = _Call(dynamic, tuple(x for x in given.items() if x[0] not in dynamic), factory)
        return optax.GradientTransformationExtraArgs(Partial(_init, call), Partial(_update, call))

    return build


def rate_at(learning_rate: Rate, count: Any) -> Any:
    return learning_rate(count) if callable(learning_rate) else learning_rate


def traceable(rate: Any) -> Any:
    """A number or a schedule, in a form that can be an argument of compiled code."""
    return as_pytree(rate) if callable(rate) else rate


def traced_rate(rate: Any) -> Any:
    """A number, or a schedule as it is now."""
    return traced(rate, (np.int32(0),)) if callable(rate) else rate


def widened(tree: PyTree) -> PyTree:
    """Each leaf in at least float32."""
    return jax.tree.map(lambda leaf: leaf.astype(working_dtype(leaf)), tree)


def is_placeholder(params: PyTree) -> bool:
    """Whether this is the empty tree with which `optax.tree_map_params` probes a state's layout."""
    return type(params).__name__ == "_ParamsPlaceholder"


def for_each_leaf(function: Callable[[jax.Array], Any], params: PyTree) -> Any:
    """A list for a state. `optax.tree_map_params` sees it as one field that holds no weights."""
    return np.zeros(()) if is_placeholder(params) else list(map(function, jax.tree.leaves(params)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Call:
    """A call of a factory as a pytree, so that equal calls share their compiled code."""

    dynamic: dict[str, Rate]
    static: tuple[tuple[str, Any], ...] = jax.tree.static()
    factory: Callable[..., optax.GradientTransformation] = jax.tree.static()

    def build(self) -> optax.GradientTransformationExtraArgs:
        return optax.with_extra_args_support(self.factory(**self.dynamic, **dict(self.static)))


def _init(call: _Call, params: PyTree) -> PyTree:
    return call.build().init(widened(real_arrays(params)))


def _update(
    call: _Call,
    updates: PyTree,
    state: PyTree,
    params: PyTree = None,
    *,
    value: Any = None,
    **_: Any,
) -> tuple[PyTree, PyTree]:
    dynamic = {name: traced_rate(argument) for name, argument in call.dynamic.items()}
    call = dataclasses.replace(call, dynamic=dynamic)
    reads_params = "weight_decay" in call.dynamic or "weight_decay" in dict(call.static)
    arrays = real_arrays(params if reads_params else None), real_arrays(value)
    return _apply(call, real_arrays(updates), state, *arrays)


@compiled
def _apply(
    call: _Call, updates: PyTree, state: PyTree, params: PyTree, value: Any
) -> tuple[PyTree, PyTree]:
    results = call.build().update(widened(updates), state, widened(params), value=value)
    return optax.tree.cast_like(results, (updates, state))
