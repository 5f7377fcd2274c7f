"""A `value_fn` together with the keywords of `update` that it takes."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax

from optax_ext.checks import PyTree
from optax_ext.objectives.least_squares import LeastSquares
from optax_ext.objectives.plain import PlainLoss, checked_value
from optax_ext.protocol import as_pytree, takes_any_keyword


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class BoundLoss:
    """A function of the weights alone. As a pytree, it compiles nothing for a new batch."""

    function: Callable[..., jax.Array]
    arrays: dict[str, PyTree]
    switches: tuple[tuple[str, Any], ...] = jax.tree.static()

    @property
    def keywords(self) -> dict[str, Any]:
        return self.arrays | dict(self.switches)

    @jax.jit  # So that the user's Python runs once, however many links evaluate it.
    def __call__(self, params: PyTree) -> jax.Array:
        return checked_value(self.function(params, **self.keywords))


def bind(value_fn: Any, keywords: Mapping[str, Any]) -> BoundLoss:
    if isinstance(value_fn, BoundLoss):
        return value_fn
    if not callable(value_fn):
        raise TypeError(
            f"This method evaluates the loss, but `value_fn` is {value_fn!r}. Call "
            "`update(grad, state, params, value=value, grad=grad, value_fn=loss, batch=batch)`."
        )

    names, takes_all = inspect.signature(value_fn).parameters, takes_any_keyword(value_fn)
    taken = {name: value for name, value in keywords.items() if takes_all or name in names}
    if keywords.get("batch") is not None and "batch" not in taken:
        raise TypeError(
            f"`update` got a `batch`, but `value_fn{inspect.signature(value_fn)}` takes none. "
            "Name its data argument `batch`, or pass the data under the name that it has."
        )
    switches = {name: value for name, value in taken.items() if isinstance(value, bool | str)}
    return BoundLoss(
        value_fn if isinstance(value_fn, LeastSquares | PlainLoss) else as_pytree(value_fn),
        {name: value for name, value in taken.items() if name not in switches},
        tuple(switches.items()),
    )
