"""Linear conjugate gradients within a ball (Steihaug 1983)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_ext.vectors import divide, dot, norm

# A solve has levelled off when the last product gained less than this share of the average one
# (Nash and Sofer 1990).
_LEAST_GAIN = 0.25


class Iterate(NamedTuple):
    solution: jax.Array
    residual: jax.Array
    direction: jax.Array
    energy: jax.Array  # The residual's square, in the preconditioner's metric.
    decrease: jax.Array  # Of the quadratic, doubled.
    is_gaining: jax.Array
    is_inside: jax.Array  # False once the curvature was not positive, or the radius was reached.
    products: jax.Array


def truncated_cg(
    product: Callable[[jax.Array], jax.Array],
    rhs: jax.Array,
    tolerance: jax.Array | float,
    max_products: jax.Array | int,
    *,
    radius: jax.Array | None = None,
    precondition: Callable[[jax.Array], jax.Array] = lambda residual: residual,
    min_products: jax.Array | int | None = None,
    max_decrease: jax.Array | float | None = None,
) -> Iterate:
    """Solves `A x = rhs` until the residual is `tolerance` times as long as `rhs`.

    A direction without positive curvature is followed as far as `radius`, if that is finite. After
    `min_products`, the solve also ends once it has levelled off. It ends, too, when `rhs·x` is
    `max_decrease` times `rhs·rhs`.
    """
    # Solved for a unit vector, whose squares cannot overflow or underflow.
    length = norm(rhs)
    unit = divide(rhs, length)

    def goes_on(it: Iterate) -> jax.Array:
        is_open = (dot(it.residual, it.residual) > tolerance**2) & (it.products < max_products)
        if min_products is not None:
            is_open &= it.is_gaining | (it.products < min_products)
        if max_decrease is not None:
            is_open &= it.decrease < max_decrease
        return is_open & it.is_inside

    def advance(it: Iterate) -> Iterate:
        smoothed = precondition(it.residual)
        energy = dot(it.residual, smoothed)
        direction = smoothed + energy / it.energy * it.direction
        image = product(direction)
        step = energy / dot(direction, image)
        to_edge = jnp.full_like(step, jnp.inf)
        if radius is not None:
            to_edge = _to_edge(it.solution, direction, radius / length)
        is_inside = (step > 0) & (step < to_edge)
        step = jnp.where(is_inside, step, jnp.nan_to_num(to_edge, posinf=0))
        decrease, products = it.decrease + step * energy, it.products + 1
        return Iterate(
            solution=it.solution + step * direction,
            residual=jnp.where(is_inside, it.residual - step * image, it.residual),
            direction=direction,
            energy=energy,
            decrease=decrease,
            is_gaining=products * step * energy > _LEAST_GAIN * decrease,
            is_inside=is_inside,
            products=products,
        )

    zeros, one, true = jnp.zeros_like(rhs), jnp.ones_like(length), jnp.ones((), bool)
    start = Iterate(zeros, unit, zeros, one, 0 * one, true, true, jnp.int32(0))
    end = jax.lax.while_loop(goes_on, advance, start)
    return end._replace(solution=length * end.solution, residual=length * end.residual)


def _to_edge(solution: jax.Array, direction: jax.Array, radius: jax.Array) -> jax.Array:
    """The multiple of the direction that takes the solution to the length `radius`."""
    here, squared = solution / radius, dot(direction, direction)
    along = dot(here, direction) / squared
    return radius * (jnp.sqrt(along**2 + (1 - dot(here, here)) / squared) - along)
