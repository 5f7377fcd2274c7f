"""What all directions share: the last step, frozen leaves, bad batches and restarts."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree
from optax_ext.line_search.line import first_step_size
from optax_ext.link import Inputs, Link
from optax_ext.vectors import all_finite, dot, flatten, per_weight, unflatten


class DirectionState(NamedTuple):
    """The last step's inputs, as flat vectors, and what the method has learned."""

    last_params: jax.Array
    last_grad: jax.Array
    last_updates: jax.Array
    has_started: jax.Array
    memory: Any


class Move(NamedTuple):
    """A step's inputs as flat vectors. After a bad batch, they are all zero."""

    inputs: Inputs
    updates: jax.Array  # The right-hand side.
    last_updates: jax.Array
    grad: jax.Array
    s: jax.Array  # The last step.
    y: jax.Array  # What it did to the gradient.
    free: jax.Array | float  # Zero for the weights of frozen leaves, and one for the rest.
    has_failed: jax.Array  # Nothing has changed, so the last direction was of no use.

    def or_afresh(
        self, direction: jax.Array, is_usable: jax.Array, metric: jax.Array | float = 1.0
    ) -> jax.Array:
        """`direction`, or else the right-hand side at a length that a search can start from."""

        def afresh() -> jax.Array:
            steepest = metric * self.updates
            return steepest * first_step_size(steepest, dot(steepest, self.grad), self.inputs.value)

        return jax.lax.cond(is_usable, lambda: direction, afresh)

    def unit_pair(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """`s` and `y` scaled to `s·y = 1`, and whether they show positive curvature.

        Quasi-Newton updates ignore that scale, and their products then stay in range.
        """
        factor = jax.lax.rsqrt(dot(self.s, self.y))
        s, y = factor * self.s, factor * self.y
        is_usable = (factor > 0) & all_finite((dot(s, s), dot(y, y)))
        return jnp.where(is_usable, s, 0), jnp.where(is_usable, y, 0), is_usable


def headroom(size: int, most: float) -> float:
    """A factor for `y·s / y·y`, which reflects only the stiffest directions.

    BFGS is slow to correct an `H` that is too small and quick with one that is too large. With few
    weights it soon forgets its start either way, and short steps keep it in its basin.
    """
    return min(max(1, size / 8), most)


class Direction(Link):
    """A subclass implements `empty_memory` and `direction`, whose result points uphill."""

    def empty_memory(self, params: PyTree) -> Any:
        raise NotImplementedError

    def direction(self, move: Move, memory: Any) -> tuple[jax.Array, Any]:
        raise NotImplementedError

    def start(self, params: PyTree) -> DirectionState:
        weights = flatten(params)
        memory = self.empty_memory(params)
        vectors = (jnp.zeros_like(weights) for _ in range(3))
        return DirectionState._make((*vectors, jnp.zeros((), bool), memory))

    def apply(self, inputs: Inputs, state: DirectionState) -> tuple[PyTree, DirectionState]:
        inputs, dtype = inputs.completed(), state.last_grad.dtype
        updates = flatten(inputs.updates, dtype)
        grad = updates if inputs.is_gradient or inputs.grad is None else flatten(inputs.grad, dtype)
        weights = state.last_params if inputs.params is None else flatten(inputs.params, dtype)
        is_finite = all_finite((updates, grad))
        weights, grad, updates = optax.tree.where(is_finite, (weights, grad, updates), state[:3])

        free: jax.Array | float = 1.0
        if not inputs.is_gradient:
            free = per_weight(inputs.free_leaves(), inputs.updates).astype(dtype)
        s, y = (
            jnp.where(state.has_started, free * x, 0)
            for x in (weights - state.last_params, grad - state.last_grad)
        )
        has_failed = (
            state.has_started & is_finite & jnp.all((s == 0) & (updates == state.last_updates))
        )
        move = Move(
            inputs,
            jnp.where(is_finite, updates, 0),
            state.last_updates,
            grad,
            s,
            y,
            free,
            has_failed,
        )

        direction, memory = self.direction(move, state.memory)
        direction = unflatten(jnp.where(is_finite, free * direction, 0), inputs.updates)
        return direction, DirectionState(
            weights, grad, updates, state.has_started | is_finite, memory
        )
