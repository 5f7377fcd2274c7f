"""A rate for each weight, kept as a gain on the common rate, so that it can follow a schedule."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree, Scalar
from optax_ext.first_order.cpu_speed import clipped
from optax_ext.first_order.rule import Rate, for_each_leaf, rate_at
from optax_ext.vectors import working_dtype

# The floor and the ceiling of the gain, where the user gives none for the rate.
LEAST_GAIN, MOST_GAIN = 1e-6, 1e3


class PerWeightState(NamedTuple):
    steps: jax.Array | None  # Only under a schedule.
    last_value: jax.Array | None  # Only for a rule that compares losses.
    gain: PyTree
    # For each leaf, what the rule remembers. Not in the weights' tree: an NNX box holds no tuple.
    memory: list[Any]


class Step(NamedTuple):
    """What all weights share in one step."""

    rate: jax.Array
    has_loss_risen: jax.Array | bool
    bounded: Callable[[jax.Array], jax.Array]  # Keeps a gain between the floor and the ceiling.


# From the step, and a leaf's gradient, gain and memory, to its direction, gain and memory.
Result = tuple[jax.Array, jax.Array, Any]
LeafRule = Callable[[Step, jax.Array, jax.Array, Any], Result]


def per_weight(
    leaf_rule: LeafRule,
    empty_memory: Callable[[jax.Array], Any],
    learning_rate: Rate,
    floor: Scalar | None,
    ceiling: Scalar | None,
    compares_losses: bool = False,
) -> optax.GradientTransformationExtraArgs:
    if isinstance(floor, int | float) and isinstance(ceiling, int | float) and floor > ceiling:
        raise ValueError(f"`min_step_size` is {floor}, which is above `max_step_size`, {ceiling}.")

    def init(params: PyTree) -> PerWeightState:
        return PerWeightState(
            jnp.zeros((), jnp.int32) if callable(learning_rate) else None,
            jnp.zeros((), working_dtype(params)) if compares_losses else None,
            optax.tree.ones_like(params),
            for_each_leaf(empty_memory, params),
        )

    def update(
        updates: PyTree, state: Any, params: PyTree = None, *, value: Any = None
    ) -> tuple[PyTree, PerWeightState]:
        rate = jnp.asarray(rate_at(learning_rate, state.steps), working_dtype(updates))
        least = LEAST_GAIN if floor is None else jnp.where(rate > 0, floor / rate, 1)
        most = MOST_GAIN if ceiling is None else jnp.where(rate > 0, ceiling / rate, 1)
        if compares_losses and value is None:
            raise TypeError("This rule compares losses. Pass `value=` to `update`.")

        bounded = functools.partial(clipped, least=least, most=most)
        step = Step(rate, compares_losses and value > state.last_value, bounded)

        gradients = jax.tree.leaves(updates)
        structure: Any = jax.tree.structure(updates)
        leaves = zip(gradients, jax.tree.leaves(state.gain), state.memory, strict=True)
        results = [leaf_rule(step, *leaf) for leaf in leaves]
        direction, gain = (structure.unflatten(r[i] for r in results) for i in range(2))
        memory = [result[2] for result in results]
        count = None if state.steps is None else optax.safe_increment(state.steps)
        return direction, PerWeightState(count, value if compares_losses else None, gain, memory)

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
