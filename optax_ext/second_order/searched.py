"""A direction followed by a search."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree
from optax_ext.line_search.line import LineSearchState, last_search
from optax_ext.link import Inputs, Link
from optax_ext.protocol import optimizer_as_pytree
from optax_ext.vectors import flatten


def searched(
    direction: optax.GradientTransformation, search: optax.GradientTransformation
) -> optax.GradientTransformationExtraArgs:
    """`optax.chain(direction, optax.scale(-1), search)`, which takes each `y` within one batch."""
    return _Searched(direction, optimizer_as_pytree(search)).transformation()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Searched(Link):
    direction: optax.GradientTransformation
    search: optax.GradientTransformation

    @property
    def _chain(self) -> optax.GradientTransformationExtraArgs:
        return optax.chain(self.direction, optax.scale(-1), self.search)

    def start(self, params: PyTree) -> Any:
        return self._chain.init(params)

    def apply(self, inputs: Inputs, state: Any) -> tuple[PyTree, Any]:
        full = inputs.completed()
        history, *rest = state
        if (stored := getattr(last_search(state), "grad", None)) is not None:
            # The search ended with the gradient here on the last batch. Whatever differs from that
            # now is due to a new batch, and must not be taken for curvature.
            shift = flatten(full.grad, history.last_grad.dtype) - flatten(
                stored, history.last_grad.dtype
            )
            history = history._replace(
                last_grad=history.last_grad + jnp.where(jnp.isfinite(shift), shift, 0)
            )

        updates, state = self._chain.update(
            full.grad if inputs.is_gradient else inputs.updates,
            (history, *rest),
            inputs.params,
            value=full.value,
            grad=full.grad,
            value_fn=inputs.loss,
        )
        if not inputs.is_complete and isinstance(record := last_search(state), LineSearchState):
            state = optax.tree.set(state, evaluations=record.evaluations + 1)
        return updates, state
