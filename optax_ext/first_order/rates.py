"""A rate for each weight, kept as a gain on the common rate, so that it can follow a schedule."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree, Scalar
from optax_ext.first_order.rule import Rate, rate_at
from optax_ext.vectors import working_dtype

# The floor and the ceiling of the gain, where the user gives none for the rate.
LEAST_GAIN, MOST_GAIN = 1e-6, 1e3


class PerWeightState(NamedTuple):
    count: jax.Array
    last_rate: jax.Array
    last_value: jax.Array
    gain: PyTree
    memory: PyTree  # For each leaf, what the rule remembers of its gradients.


class Step(NamedTuple):
    """What all weights share in one step."""

    rate: jax.Array
    last_rate: jax.Array
    has_loss_risen: jax.Array | None
    bounded: Callable[[jax.Array], jax.Array]  # Keeps a gain between the floor and the ceiling.


# From the step, and a leaf's gradient, gain and memory, to its direction, gain and memory.
LeafRule = Callable[[Step, jax.Array, jax.Array, Any], tuple[jax.Array, jax.Array, Any]]


def per_weight(
    leaf_rule: LeafRule,
    empty_memory: Callable[[jax.Array], Any],
    learning_rate: Rate,
    floor: Scalar | None,
    ceiling: Scalar | None,
) -> optax.GradientTransformationExtraArgs:
    if isinstance(floor, int | float) and isinstance(ceiling, int | float) and floor > ceiling:
        raise ValueError(f"`min_step_size` is {floor}, which is above `max_step_size`, {ceiling}.")

    def init(params: PyTree) -> PerWeightState:
        dtype = working_dtype(params)
        return PerWeightState(
            jnp.zeros((), jnp.int32),
            jnp.zeros((), dtype),
            jnp.zeros((), dtype),
            optax.tree.ones_like(params),
            jax.tree.map(empty_memory, params),
        )

    def update(
        updates: PyTree, state: Any, params: PyTree = None, *, value: Any = None
    ) -> tuple[PyTree, PerWeightState]:
        rate = jnp.asarray(rate_at(learning_rate, state.count), state.last_rate.dtype)
        least = LEAST_GAIN if floor is None else jnp.where(rate > 0, floor / rate, 1)
        most = MOST_GAIN if ceiling is None else jnp.where(rate > 0, ceiling / rate, 1)
        value = None if value is None else value.astype(state.last_value.dtype)
        has_risen = None if value is None else value > state.last_value
        step = Step(rate, state.last_rate, has_risen, lambda gain: jnp.clip(gain, least, most))

        gradients, structure = jax.tree.flatten(updates)
        leaves = zip(
            gradients,
            jax.tree.leaves(state.gain),
            structure.flatten_up_to(state.memory),
            strict=True,
        )
        results = [leaf_rule(step, *leaf) for leaf in leaves]
        direction, gain, memory = (structure.unflatten(r[i] for r in results) for i in range(3))
        last_value = state.last_value if value is None else value
        return direction, PerWeightState(
            optax.safe_increment(state.count), rate, last_value, gain, memory
        )

    return optax.GradientTransformationExtraArgs(init, update)


def sign(x: jax.Array) -> jax.Array:
    """Signs are compared, never a product of gradients, which underflows."""
    return (x > 0).astype(jnp.int8) - (x < 0).astype(jnp.int8)


def no_sign(leaf: jax.Array) -> jax.Array:
    return jnp.zeros_like(leaf, jnp.int8)


def adapted(
    gain: jax.Array, agreement: jax.Array, eta_plus: Scalar, eta_minus: Scalar
) -> jax.Array:
    return jnp.where(
        agreement > 0, eta_plus * gain, jnp.where(agreement < 0, eta_minus * gain, gain)
    )
