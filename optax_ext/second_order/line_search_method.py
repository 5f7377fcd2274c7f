"""A direction followed by a search."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree
from optax_ext.line_search.line import Search
from optax_ext.link import Inputs, Link, as_method
from optax_ext.vectors import flatten, unflatten

_OPTAX_SEARCHES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState


def with_search(
    direction: optax.GradientTransformation, search: optax.GradientTransformation
) -> optax.GradientTransformationExtraArgs:
    """`optax.chain(direction, optax.scale(-1), search)`, which takes each `y` within one batch."""
    return _LineSearchMethod(as_method(direction), as_method(search)).transformation()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _LineSearchMethod(Link):
    direction: Any
    search: Any

    def check(self, loss: Any) -> None:
        self.direction.check(loss)

    def start(self, params: PyTree) -> Any:
        start = self.search.start if isinstance(self.search, Search) else self.search.init
        return self.direction.start(params), optax.EmptyState(), start(params)

    def evaluation(self, state: Any, params: PyTree) -> tuple[jax.Array, PyTree] | None:
        return self.search.evaluation(state[-1], params)

    def apply(self, inputs: Inputs, state: Any) -> tuple[PyTree, Any]:
        (history, between, record), full = state, inputs.completed()
        if (ending := self._last_gradient(state, inputs.params)) is not None:
            # Whatever differs now from the gradient at which the last search ended is due to a new
            # batch, and must not be taken for curvature.
            shift = flatten(full.grad) - flatten(ending)
            shift = jnp.where(jnp.isfinite(shift), shift, 0).astype(history.last_grad.dtype)
            history = history._replace(last_grad=history.last_grad + shift)

        direction, history = self.direction.uphill(full, history)
        if isinstance(self.search, Search):
            step, record = self.search.along(full, -direction, record)
            updates = unflatten(step, full.params)
            if not inputs.is_complete:
                record = self.search.with_one_more_evaluation(record)
        else:
            known = {"value": full.value, "grad": full.grad, "value_fn": full.loss}
            downhill = unflatten(-direction, full.params)
            updates, record = self.search.update(downhill, record, full.params, **known)
        return updates, (history, between, record)

    def _last_gradient(self, state: Any, params: PyTree) -> PyTree:
        if isinstance(state[-1], _OPTAX_SEARCHES):
            return state[-1].grad
        known = self.evaluation(state, params)
        return known and known[1]
