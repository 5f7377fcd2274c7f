"""Whether the place where a run has stopped is a minimum."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_ext.checks import PyTree
from optax_ext.curvature.derivatives import Product, balanced_hessian, hessian_product
from optax_ext.curvature.krylov import truncated_cg
from optax_ext.vectors import divide, dot, flatten, norm, resolution

_MAX_EXACT_WEIGHTS = 64
_MAX_PRODUCTS = 20


class _Newton(NamedTuple):
    step: jax.Array
    is_convex: jax.Array
    units: jax.Array | float  # In which lengths are compared.


@jax.default_matmul_precision("highest")
def is_minimum(
    loss: Callable[[PyTree], jax.Array],
    params: PyTree,
    value: jax.Array,
    grad: PyTree,
    tolerance: jax.Array | float,
    start_length: jax.Array,
) -> jax.Array:
    """True if no curvature is negative, and a Newton step would barely change loss or weights.

    Both changes are relative, so the answer does not depend on the units of the loss.
    """
    weights, gradient = flatten(params), flatten(grad)
    # A loss is flat to rounding within the square root of epsilon from its minimum.
    accuracy = resolution(params) ** 0.5
    tolerance = jnp.maximum(tolerance, accuracy)
    solve = _exact if weights.size <= _MAX_EXACT_WEIGHTS else _estimated
    step, is_convex, units = solve(hessian_product(loss, params), gradient, accuracy)

    is_near = norm(step / units) <= tolerance * norm(weights / units)
    is_at_origin = norm(weights) + norm(step) <= tolerance**2 * start_length
    is_level = dot(gradient, step) / 2 <= tolerance * jnp.abs(value)
    return is_convex & (is_near | is_at_origin | is_level)


def _exact(product: Product, gradient: jax.Array, accuracy: float) -> _Newton:
    hessian, units = balanced_hessian(product, gradient, columns_at_once=None)
    values, vectors = jnp.linalg.eigh(hessian)
    shares = (units * gradient) @ vectors / jnp.maximum(jnp.abs(values), accuracy**2)
    return _Newton(units * (vectors @ shares), values[0] > -accuracy * values[-1], units)


def _estimated(product: Product, gradient: jax.Array, accuracy: float) -> _Newton:
    """By conjugate gradients, which also start from a probe: the gradient can miss a saddle."""
    probe = jnp.cos(jnp.arange(gradient.size, dtype=gradient.dtype))
    curvature = divide(norm(product(probe)), norm(probe))

    # The shifts keep the rounding in flat directions from passing for negative curvature.
    def solve(problem: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        rhs, shift = problem
        end = truncated_cg(lambda v: product(v) + shift * v, rhs, accuracy**2, _MAX_PRODUCTS)
        return end.solution, end.is_inside | (norm(end.residual) <= accuracy * norm(rhs))

    shifts = curvature * jnp.array([0, accuracy], gradient.dtype)
    steps, are_convex = jax.lax.map(solve, (jnp.stack([gradient, probe]), shifts))
    return _Newton(steps[0], are_convex.all(), 1.0)
