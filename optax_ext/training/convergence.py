"""Whether the place where a run has stopped is a minimum."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from optax_ext.checks import PyTree
from optax_ext.curvature.derivatives import hessian_product
from optax_ext.curvature.krylov import truncated_cg
from optax_ext.vectors import dot, flatten, norm, resolution

_MAX_PRODUCTS = 20


def is_minimum(
    loss: Callable[[PyTree], jax.Array],
    params: PyTree,
    value: jax.Array,
    grad: PyTree,
    tolerance: jax.Array,
    start_length: jax.Array,
) -> jax.Array:
    """True if the curvature is positive, and a Newton step would barely change loss or weights.

    Both changes are relative, so the answer does not depend on units. The step comes from a few
    conjugate-gradient iterations.
    """
    weights, gradient = flatten(params), flatten(grad)
    # A loss is flat to rounding within the square root of epsilon from its minimum.
    accuracy = resolution(params) ** 0.5
    tolerance = jnp.maximum(tolerance, accuracy)

    # Each weight is measured by its own size, or else the stiffest would hide the others.
    units = jnp.maximum(jnp.abs(weights), negligible_step(weights, tolerance, start_length))
    units = jnp.where(units > 0, units, 1)
    scale = units / jnp.max(units)
    product = hessian_product(loss, params)

    # A gradient of exactly zero leaves nothing to solve, but may be a plateau or a maximum.
    is_stationary = jnp.all(gradient == 0)
    rhs = jnp.where(
        is_stationary, jnp.cos(jnp.arange(weights.size)).astype(scale.dtype), scale * gradient
    )
    newton = truncated_cg(
        lambda vector: scale * product(scale * vector),
        rhs,
        accuracy**2,
        jnp.where(is_stationary, 1, _MAX_PRODUCTS),
    )
    # Once the residual is small, the curvature that is left may be rounding.
    is_convex = newton.is_inside | (norm(newton.residual) <= accuracy * norm(rhs))
    step = scale * newton.solution
    is_near = jnp.all(jnp.abs(step) <= tolerance * units)
    is_level = dot(gradient, step) / 2 <= tolerance * jnp.abs(value)
    return is_convex & (is_stationary | is_near | is_level)


def negligible_step(weights: jax.Array, tolerance: jax.Array, start_length: jax.Array) -> jax.Array:
    """A step length relative to the weights, which stays positive at a minimum in the origin."""
    return tolerance * jnp.maximum(norm(weights), tolerance * start_length)
