"""`jᵀ(JᵀJ + shift I)⁻¹j`: the variance of a fitted quantity that has the gradient `j`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from optax_ext.curvature.jacobian import Linearization, columns, sum_over_rows
from optax_ext.curvature.outer_products import Outer
from optax_ext.curvature.systems import RightHandSide, Solver, System
from optax_ext.vectors import all_finite, dot, join

Variance = Callable[[jax.Array], jax.Array]

_MAX_SPECTRAL_WEIGHTS = 512  # Past this, a spectrum costs far more than a factorisation.
_CHUNK_ROWS = 1024


def variance_of(
    linear: Linearization, solver: Solver, shift: jax.Array, epsilon: float
) -> Variance:
    """`epsilon` is that of the type in which the model computes its derivatives."""
    if linear.weights.size <= min(linear.residuals.size, solver.max_size, _MAX_SPECTRAL_WEIGHTS):
        return _by_spectrum(linear, shift, epsilon)
    system = solver.system(linear, None)
    shift = _definite(system, linear, shift)
    if system.inverse_form is not None:
        return system.inverse_form(shift)
    solve = system.factorise(shift)
    return lambda row: dot(row, solve(RightHandSide(linear.residuals, total=row)))


def _by_spectrum(linear: Linearization, shift: jax.Array, epsilon: float) -> Variance:
    """Leaves out the directions in which both `J` and `j` are only rounding.

    In `a c exp(bt)`, a change that keeps `a c` does nothing. Its rounding errors would pass for
    one more function to fit, however small they are.
    """
    root = _root(linear, shift)
    sizes = jnp.linalg.norm(root, axis=0)
    _, values, directions = jnp.linalg.svd(root / sizes)
    own = jnp.finfo(linear.dtype).eps * values[0]
    rounding = 2 * epsilon + 64 * own

    def variance(row: jax.Array) -> jax.Array:
        shares = directions @ (row / sizes)
        parts = jnp.square(shares / jnp.maximum(values, own))
        resolved = jnp.sum(parts, where=values > rounding)
        is_rounding = jnp.sum(shares**2, where=values <= rounding) <= rounding**2 * resolved
        return jnp.where(is_rounding, resolved, jnp.sum(parts))

    return variance


def _root(linear: Linearization, shift: jax.Array) -> jax.Array:
    """An `R` with `RᵀR = JᵀJ + shift I`, as exact as from a QR factorisation of `J`.

    The matrix squares the condition number. So it is formed a second time, in the basis that the
    first has found, where it is nearly the identity.
    """

    def refine(_: int, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        root, basis = pair  # Each is the other's inverse.
        matrix = _normal_matrix(linear, basis) + shift * basis.T @ basis
        diagonal = jnp.diagonal(matrix)
        sizes = jnp.sqrt(jnp.where(diagonal > 0, diagonal, epsilon**2))
        values, vectors = jnp.linalg.eigh(matrix / sizes / sizes[:, None])
        lengths = jnp.sqrt(jnp.maximum(values, epsilon))
        return (vectors * lengths).T * sizes @ root, basis / sizes @ (vectors / lengths)

    epsilon, identity = (
        jnp.finfo(linear.dtype).eps,
        jnp.eye(linear.weights.size, dtype=linear.dtype),
    )
    return jax.lax.fori_loop(0, 2, refine, (identity, identity))[0]


def _normal_matrix(linear: Linearization, basis: jax.Array) -> jax.Array:
    def of_rows(blocks: list[jax.Array | Outer]) -> jax.Array:
        transposed = basis.T @ join([columns(block).T for block in blocks])
        return transposed @ transposed.T

    parts = zip(linear.terms, linear.modes, linear.widths, strict=True)
    matrices = [
        sum_over_rows(of_rows, term, mode, linear.params, max(1, _CHUNK_ROWS // width))
        for term, mode, width in parts
    ]
    return sum(matrices[1:], matrices[0])


def _definite(system: System, linear: Linearization, shift: jax.Array) -> jax.Array:
    """`shift`, or as little more as it takes not to be lost in the rounding of the matrix."""
    probe = RightHandSide(jnp.ones_like(linear.residuals), jnp.ones_like(linear.weights))
    rounding = jnp.finfo(linear.dtype).eps * system.trace

    def is_lost(shift: jax.Array) -> jax.Array:
        return ~all_finite(system.factorise(shift / 2)(probe)) & (shift < 8 * rounding)

    return jax.lax.while_loop(is_lost, lambda s: jnp.maximum(2 * s, rounding / 256), shift)
