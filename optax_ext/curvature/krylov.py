"""Linear conjugate gradients that stop at the first direction without positive curvature."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_ext.vectors import divide, dot, norm


class Iterate(NamedTuple):
    solution: jax.Array
    residual: jax.Array
    direction: jax.Array
    is_convex: jax.Array  # If false, the last step met curvature that was not positive.
    products: jax.Array


def truncated_cg(
    product: Callable[[jax.Array], jax.Array],
    rhs: jax.Array,
    tolerance: jax.Array | float,
    max_products: jax.Array | int,
) -> Iterate:
    """Solves `A x = rhs` until the residual is `tolerance` times as long as `rhs`."""
    # Solved for a unit vector, whose squares cannot overflow or underflow.
    length = norm(rhs)
    unit = divide(rhs, length)

    def goes_on(it: Iterate) -> jax.Array:
        is_open = dot(it.residual, it.residual) > tolerance**2
        return is_open & it.is_convex & (it.products < max_products)

    def advance(it: Iterate) -> Iterate:
        image = product(it.direction)
        curvature, squared = dot(it.direction, image), dot(it.residual, it.residual)
        is_convex = (curvature > 0) & jnp.isfinite(curvature)
        # Against negative curvature, the step goes as far as if it were positive.
        step = jnp.nan_to_num(squared / jnp.abs(curvature), posinf=0)
        residual = it.residual - step * image
        direction = residual + dot(residual, residual) / squared * it.direction
        return Iterate(
            it.solution + step * it.direction,
            jnp.where(is_convex, residual, it.residual),
            direction,
            is_convex,
            it.products + 1,
        )

    start = Iterate(jnp.zeros_like(rhs), unit, unit, jnp.ones((), bool), jnp.int32(0))
    end = jax.lax.while_loop(goes_on, advance, start)
    return end._replace(solution=length * end.solution, residual=length * end.residual)
