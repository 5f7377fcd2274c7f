"""Newton directions, from the whole Hessian or from its products with vectors."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree, check_dense_size, checked_count, checked_max_size
from optax_ext.curvature.derivatives import Product, balanced_hessian, hessian_product
from optax_ext.curvature.krylov import truncated_cg
from optax_ext.second_order.direction import Direction, Move
from optax_ext.vectors import all_finite, divide, flatten, norm, working_dtype

# All columns at once would hold as many copies of the activations as there are weights.
_COLUMNS_AT_ONCE = 32

_LOOSEST = 0.1
# Far from a minimum the full solution is too long, and the search would undo the work on it.
_RADIUS_GROWTH = 1.5


def scale_by_newton(max_size: int | None = None) -> optax.GradientTransformationExtraArgs:
    """Multiplies the updates by the inverse of the Hessian of `value_fn`.

    Where the Hessian is not positive definite, its eigenvalues are replaced by their sizes, and the
    direction gets a part along the most negative one, which leads off a saddle or a maximum.

    Args:
        max_size: The most weights to accept; 16,384 by default.

    References:
        Nocedal and Wright, Numerical Optimization, 2006, section 3.4.
    """
    return _Newton(checked_max_size(max_size)).transformation()


def scale_by_newton_cg(max_products: int = 250) -> optax.GradientTransformationExtraArgs:
    """Solves Newton's system roughly, by conjugate gradients on Hessian-vector products.

    It solves more exactly the further the gradient has fallen. It stops at negative curvature, and
    at one and a half times the length of the last step.

    Args:
        max_products: The most products in one step.

    References:
        Nocedal and Wright, Numerical Optimization, 2006, section 7.1.
    """
    return _NewtonCG(checked_count("max_products", max_products)).transformation()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Newton(Direction):
    leaves_saddles = True
    max_size: int = jax.tree.static()

    def empty_memory(self, params: PyTree) -> None:
        check_dense_size(flatten(params), self.max_size, instead="`ox.newton_cg()`")

    @jax.default_matmul_precision("highest")
    def direction(self, move: Move, memory: None) -> tuple[jax.Array, None]:
        rhs = move.updates
        product = _product(move, move.free + move.idle)
        hessian, units = balanced_hessian(product, rhs, _COLUMNS_AT_ONCE)
        # A leaf without a gradient may be frozen, so it moves only if that can lead off a saddle.
        is_stuck = move.has_failed | jnp.all(rhs == 0)
        moves = move.free + move.idle * (is_stuck | (jnp.diagonal(hessian) < 0))
        hessian = moves[:, None] * hessian * moves
        # The shift keeps rounding from making a huge step where the Hessian is singular.
        shifted = hessian + 4 * jnp.finfo(rhs.dtype).eps * jnp.eye(rhs.size, dtype=rhs.dtype)
        convex = jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(shifted), units * rhs)
        direction = units * jax.lax.cond(
            all_finite(convex) | ~all_finite(hessian),
            lambda: convex,
            lambda: _solve_indefinite(hessian, units * rhs, 1 / norm(units)),
        )
        has_other_way = ~move.has_failed | jnp.any(move.idle)
        return move.or_steepest(moves * direction, all_finite(direction) & has_other_way), None


def _solve_indefinite(hessian: jax.Array, rhs: jax.Array, unit_length: jax.Array) -> jax.Array:
    values, vectors = jnp.linalg.eigh(hessian)
    rounding = jnp.finfo(rhs.dtype).eps ** 0.5 * jnp.max(jnp.abs(values))
    shares = (rhs @ vectors) / jnp.maximum(jnp.abs(values), rounding)
    # On a ridge the gradient has no part along the way down, so the direction is given one.
    least = jnp.where(jnp.any(shares != 0), 0.1 * norm(shares), unit_length)
    escape = jnp.copysign(jnp.maximum(jnp.abs(shares[0]), least), shares[0])
    escapes = (jnp.arange(len(shares)) == 0) & (values[0] < -rounding)
    return vectors @ jnp.where(escapes, escape, shares)


class NewtonCGMemory(NamedTuple):
    largest_gradient: jax.Array
    products: jax.Array  # In the last step.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _NewtonCG(Direction):
    max_products: int

    def empty_memory(self, params: PyTree) -> NewtonCGMemory:
        return NewtonCGMemory(jnp.zeros((), working_dtype(params)), jnp.int32(0))

    def direction(self, move: Move, memory: NewtonCGMemory) -> tuple[jax.Array, NewtonCGMemory]:
        length = norm(move.updates)
        largest = jnp.maximum(length, memory.largest_gradient)
        tolerance = jnp.minimum(_LOOSEST, jnp.sqrt(divide(length, largest)))
        last_step = norm(move.s)
        radius = jnp.where(last_step > 0, _RADIUS_GROWTH * last_step, jnp.inf)
        end = truncated_cg(
            _product(move, move.free), move.updates, tolerance, self.max_products, radius=radius
        )
        is_usable = jnp.any(end.solution != 0) & all_finite(end.solution) & ~move.has_failed
        return move.or_steepest(end.solution, is_usable), NewtonCGMemory(largest, end.products)


def _product(move: Move, mask: jax.Array | float) -> Product:
    """Products with the Hessian of the weights that `mask` marks."""
    product = hessian_product(move.inputs.loss, move.inputs.params)
    return lambda vector: mask * product(mask * vector)
