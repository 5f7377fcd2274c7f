"""Linear conjugate gradients within a ball (Steihaug 1983)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_ext.vectors import divide, dot, norm


class Iterate(NamedTuple):
    solution: jax.Array
    residual: jax.Array
    direction: jax.Array
    is_inside: jax.Array  # False once the curvature was not positive, or the radius was reached.
    products: jax.Array


def truncated_cg(
    product: Callable[[jax.Array], jax.Array],
    rhs: jax.Array,
    tolerance: jax.Array | float,
    max_products: jax.Array | int,
    radius: jax.Array | float = jnp.inf,
) -> Iterate:
    """Solves `A x = rhs` until the residual is `tolerance` times as long as `rhs`.

    A direction without positive curvature is followed as far as `radius`, if that is finite.
    """
    # Solved for a unit vector, whose squares cannot overflow or underflow.
    length = norm(rhs)
    unit, radius = divide(rhs, length), radius / length

    def goes_on(it: Iterate) -> jax.Array:
        is_open = dot(it.residual, it.residual) > tolerance**2
        return is_open & it.is_inside & (it.products < max_products)

    def advance(it: Iterate) -> Iterate:
        image = product(it.direction)
        squared, to_edge = dot(it.residual, it.residual), _to_edge(it, radius)
        step = squared / dot(it.direction, image)
        is_inside = (step > 0) & (step < to_edge)
        step = jnp.where(is_inside, step, jnp.nan_to_num(to_edge, posinf=0))
        residual = jnp.where(is_inside, it.residual - step * image, it.residual)
        direction = residual + dot(residual, residual) / squared * it.direction
        solution = it.solution + step * it.direction
        return Iterate(solution, residual, direction, is_inside, it.products + 1)

    start = Iterate(jnp.zeros_like(rhs), unit, unit, jnp.ones((), bool), jnp.int32(0))
    end = jax.lax.while_loop(goes_on, advance, start)
    return end._replace(solution=length * end.solution, residual=length * end.residual)


def _to_edge(it: Iterate, radius: jax.Array) -> jax.Array:
    """The multiple of the direction that takes the solution to the length `radius`."""
    here, squared = it.solution / radius, dot(it.direction, it.direction)
    along = dot(here, it.direction) / squared
    return radius * (jnp.sqrt(along**2 + (1 - dot(here, here)) / squared) - along)
