"""What a verdict has found."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree


class Reason(enum.IntEnum):
    NONE = 0  # No verdict yet.
    MINIMUM = 1
    SLOPE = 2  # The loss can still fall by more than its rounding.
    SADDLE = 3
    PLATEAU = 4  # Weights have lost the effect that they have elsewhere.
    UNRESOLVED = 5  # Rounding hides the curvature in some direction.
    NON_FINITE = 6  # Of the gradient.
    UNDERFLOW = 7  # Of the loss and its derivatives.
    IDLE = 8  # A minimum, if the loss never uses the weights that have no effect here.
    REDUNDANT = 9  # A minimum, if the weights that cancel here do so everywhere.


class Finding(NamedTuple):
    reason: jax.Array
    is_idle: jax.Array  # For each weight of the flat vector, whether it has no effect on the loss.

    @staticmethod
    def none(params: PyTree) -> "Finding":
        return Finding(jnp.int32(Reason.NONE), jnp.zeros(optax.tree.size(params), bool))

    @staticmethod
    def first_of(is_idle: jax.Array, *rules: tuple[Any, Any]) -> "Finding":
        """The reason of the first rule that holds. If none does, nothing is against a minimum."""
        holds, reasons = zip(*rules, (is_idle.any(), Reason.IDLE), strict=True)
        reason = jnp.int32(Reason.MINIMUM)
        for condition, outcome in zip(holds[::-1], reasons[::-1], strict=True):
            reason = jnp.where(condition, jnp.asarray(outcome, jnp.int32), reason)
        return Finding(reason, is_idle)
