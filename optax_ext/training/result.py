"""What a run gives back."""

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_ext.checks import PyTree
from optax_ext.training.message import message


class Status(enum.IntEnum):
    """Why a run ended."""

    CONVERGED = 1
    """Progress ended, and the loss and its derivatives there show a minimum."""
    TARGET_REACHED = 2
    """The loss is at or below `target`."""
    EARLY_STOPPED = 3
    """The validation loss had no new low for `patience` steps, or was lowest before the end."""
    MAX_STEPS = 4
    """The run took `max_steps` steps."""
    STALLED = 5
    """Progress ended, but no minimum could be confirmed there."""
    NON_FINITE = 6
    """The loss, its gradient or the weights were NaN or infinite."""
    TIME_LIMIT = 7
    """The run used up `max_seconds`."""
    STOPPED = 8
    """The run had not ended by itself: a callback or Ctrl-C stopped it, or a callback looks on."""

    def __str__(self) -> str:
        return self.name


class History(NamedTuple):
    """Up to 1,024 records of a run, thinned evenly, with the first and the last step.

    Under `jit` or `vmap` the arrays have that full length, and repeat their last record.
    """

    step: Any
    value: Any
    monitor: PyTree = None
    validation_step: Any = None
    validation: Any = None


@dataclasses.dataclass(frozen=True)
class Result:
    """The outcome of `minimize`. Under `jit` or `vmap`, `steps` and `status` are arrays."""

    params: PyTree = dataclasses.field(repr=False)
    value: jax.Array
    steps: Any
    status: Any
    history: History = dataclasses.field(repr=False)
    state: PyTree = dataclasses.field(repr=False)
    validation: jax.Array | None
    """The validation loss of `params`, if there were validation data."""
    method: str | None
    """The name of the method, if `minimize` chose it."""
    run: PyTree = dataclasses.field(default=None, repr=False)
    """What `minimize(resume=)` needs besides `state`. Its layout is private."""

    @property
    def message(self) -> str:
        """One sentence on why the run ended and what to try. It names weights without effect."""
        if np.ndim(self.status) > 0:
            raise ValueError(
                "This result holds several runs. Pick one first: "
                "`jax.tree.map(lambda x: x[0], result).message`."
            )
        finding = None if self.run is None else self.run.finding
        return message(Status(int(self.status)).name, finding, self.params)


def _flatten_with_keys(result: Result) -> tuple[list[tuple[Any, PyTree]], Any]:
    # A result without `run` has the structure that version 0.1 saved.
    absent = ("method", "run") if result.run is None else ("method",)
    names = tuple(field.name for field in dataclasses.fields(result) if field.name not in absent)
    parts = [(jax.tree_util.GetAttrKey(name), getattr(result, name)) for name in names]
    return parts, (names, result.method)


def _unflatten(static: Any, parts: Any) -> Result:
    names, method = static
    return Result(**dict(zip(names, parts, strict=True)), method=method)


jax.tree_util.register_pytree_with_keys(Result, _flatten_with_keys, _unflatten)


class Interrupted(KeyboardInterrupt):
    """What Ctrl-C raises in `minimize`. `result` has the run so far, and can be resumed."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result
