"""Nonlinear conjugate gradients.

Each formula gives β from the gradient `g`, the last gradient `old`, and the last direction `d`,
which like a gradient points uphill.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree, Scalar, check_positive
from optax_ext.second_order.direction import Direction, Move
from optax_ext.vectors import dot, flatten

Formula = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def polak_ribiere(g: jax.Array, old: jax.Array, d: jax.Array) -> jax.Array:
    """`max(0, g·(g − old) / old·old)`."""
    return jnp.maximum(0, dot(g, g - old) / dot(old, old))


def fletcher_reeves(g: jax.Array, old: jax.Array, d: jax.Array) -> jax.Array:
    """`g·g / old·old`."""
    return dot(g, g) / dot(old, old)


def hestenes_stiefel(g: jax.Array, old: jax.Array, d: jax.Array) -> jax.Array:
    """`g·(g − old) / d·(old − g)`."""
    return dot(g, g - old) / dot(d, old - g)


def dai_yuan(g: jax.Array, old: jax.Array, d: jax.Array) -> jax.Array:
    """`g·g / d·(old − g)`."""
    return dot(g, g) / dot(d, old - g)


def hager_zhang(g: jax.Array, old: jax.Array, d: jax.Array) -> jax.Array:
    """Hestenes-Stiefel with a term that makes every direction downhill, and a lower bound.

    The bound is that of Hager and Zhang (2013), which unlike their first one ignores units.
    """
    y = g - old
    curvature = -dot(d, y)
    beta = (dot(g, y) + 2 * dot(y, y) * (dot(d, g) / curvature)) / curvature
    return jnp.maximum(beta, -0.4 * dot(d, old) / dot(d, d))


def moller(g: jax.Array, old: jax.Array, d: jax.Array) -> jax.Array:
    """`g·(g − old) / d·old`, the formula of scaled conjugate gradients."""
    return dot(g, g - old) / dot(d, old)


def scale_by_conjugate_gradient(
    formula: Formula | None = None, powell_restart: Scalar | None = 0.2
) -> optax.GradientTransformationExtraArgs:
    """Turns the updates `g` into `d = g + β d`, and restarts with `d = g` if that is not downhill.

    Args:
        formula: Gives β: `polak_ribiere` (the default), `fletcher_reeves`, `hestenes_stiefel`,
            `dai_yuan`, `hager_zhang`, or your own function of `(g, old, d)`.
        powell_restart: Also restarts when `|g·old|` is this share of `g·g` or more, as the
            gradients of a quadratic would be orthogonal. None turns that off.

    References:
        Hager and Zhang, A survey of nonlinear conjugate gradient methods, 2006.
        Powell, Restart procedures for the conjugate gradient method, 1977.
    """
    if formula is not None and not callable(formula):
        raise TypeError(f"`formula` must be a function such as `ox.dai_yuan`, not {formula!r}.")
    if powell_restart is not None:
        check_positive("powell_restart", powell_restart)
    return _ConjugateGradient(powell_restart, formula or polak_ribiere).transformation()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _ConjugateGradient(Direction):
    needs_loss = needs_params = False
    powell_restart: Scalar | None
    formula: Formula = jax.tree.static()

    def empty_memory(self, params: PyTree) -> jax.Array:
        return jnp.zeros_like(flatten(params))

    def direction(self, move: Move, memory: jax.Array) -> tuple[jax.Array, jax.Array]:
        # β does not depend on the scale, and at this one no product overflows or underflows.
        scale = jnp.max(jnp.abs(move.updates))
        g, old, d = (x / scale for x in (move.updates, move.last_updates, memory))
        beta = self.formula(g, old, d)
        slope = dot(g + beta * d, move.grad / scale)
        goes_on = (slope > 0) & jnp.isfinite(slope) & ~move.has_failed
        if self.powell_restart is not None:
            goes_on &= jnp.abs(dot(g, old)) < self.powell_restart * dot(g, g)
        direction = move.updates + jnp.where(goes_on, beta, 0) * memory
        return direction, jnp.where(scale > 0, direction, memory)
