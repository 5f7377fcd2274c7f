"""Several optimizers from one start."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax

from optax_ext.checks import PyTree
from optax_ext.compiling import run_clock
from optax_ext.training.minimize import minimize
from optax_ext.training.result import Result


@dataclasses.dataclass(frozen=True)
class Entry:
    """One optimizer's run. Times are in seconds, and only `compile_seconds` includes compiling."""

    result: Result
    seconds: float
    compile_seconds: float
    curve: tuple[np.ndarray, np.ndarray] = dataclasses.field(repr=False)
    """Times and losses, one for each record of the history."""


class Comparison(dict[str, Entry]):
    """The entries by name. It prints as a table."""

    def __repr__(self) -> str:
        rows = [{"optimizer": name, **dict(_cells(entry))} for name, entry in self.items()]
        table = [list(row) for row in rows[:1]] + [list(row.values()) for row in rows]
        widths = [max(map(len, map(str, column))) for column in zip(*table, strict=True)]
        return "\n".join(
            "  ".join([f"{row[0]!s:<{widths[0]}}", *map(str.rjust, row[1:], widths[1:])])
            for row in table
        )


def compare(
    loss: Callable[..., jax.Array],
    params: PyTree,
    optimizers: Mapping[str, optax.GradientTransformation],
    **options: Any,
) -> Comparison:
    """Runs `minimize` with each optimizer from the same `params`, and times it.

    Args:
        loss: As for `minimize`.
        params: The starting weights.
        optimizers: The optimizers by name.
        **options: Those of `minimize`, except `progress`. With `validation`, each run stops early
            and the table shows its held-out loss.

    Example:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> loss = ox.least_squares(lambda w: (10 * (w[1] - w[0] ** 2), 1 - w[0]))
        >>> optimizers = {"LM": ox.levenberg_marquardt(), "Adam": optax.adam(0.1)}
        >>> table = ox.compare(loss, jnp.array([-1.2, 1.0]), optimizers, target=1e-6)
        >>> table["LM"].result.steps < table["Adam"].result.steps
        True
    """
    if not isinstance(optimizers, Mapping) or not optimizers:
        raise TypeError('`optimizers` must be a dict such as `{"LM": ox.levenberg_marquardt()}`.')
    if "progress" in options:
        raise TypeError("`compare` takes no `progress`, because a bar would disturb its timings.")
    return Comparison(
        (name, _timed_run(loss, params, optimizer, options))
        for name, optimizer in optimizers.items()
    )


def _timed_run(
    loss: Callable[..., jax.Array],
    params: PyTree,
    optimizer: optax.GradientTransformation,
    options: dict[str, Any],
) -> Entry:
    wall = time.perf_counter()
    minimize(loss, params, optimizer, **{**options, "max_steps": 0})  # The first trace is slow.
    started = run_clock()
    marks: dict[int, float] = {}

    def mark(step: int, _: float) -> None:
        marks[step] = run_clock() - started

    result = minimize(loss, params, optimizer, progress=mark, **options)
    seconds = run_clock() - started
    times = np.interp(result.history.step, list(marks), list(marks.values()))
    return Entry(
        result, seconds, time.perf_counter() - wall - seconds, (times, result.history.value)
    )


def _cells(entry: Entry) -> Iterator[tuple[str, str]]:
    result = entry.result
    yield "loss", f"{result.value:.3e}"
    if result.validation is not None:
        yield "held-out", f"{result.validation:.3e}"
    yield "steps", f"{result.steps:,}"
    yield "seconds", f"{entry.seconds:.3f}"
    yield "compile", f"{entry.compile_seconds:.2f}"
    yield "status", result.status.name
