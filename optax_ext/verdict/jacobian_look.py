"""A closer look at residuals, where the Hessian loses some direction in its rounding."""

import jax
import jax.numpy as jnp

from optax_ext.checks import PyTree
from optax_ext.curvature.jacobian import Linearization
from optax_ext.curvature.orthogonal import column_lengths, triangle_of, with_diagonal
from optax_ext.vectors import all_finite, divide, norm
from optax_ext.verdict.elsewhere import elsewhere
from optax_ext.verdict.finding import Finding, Reason
from optax_ext.verdict.site import FLAT, Newton, Site

_MOST_TILT = 0.03  # Excuses a loss that is 0.05% above its minimum.
_FEW_ROWS, _FEW_WEIGHTS = 1000, 8


def by_jacobian(site: Site, so_far: Finding) -> Finding:
    """Gauss-Newton's step, from a factor that keeps twice the digits, and sees past a bend."""
    linear, weights = site.linearized(), site.weights
    triangle = _curvature_root(site, linear, site.question.params)
    units = 1 / column_lengths(triangle)
    is_flat, length = jnp.isinf(units), norm(linear.residuals)
    finite_units = jnp.where(is_flat, 0, units)
    _, sensitivities, directions = jnp.linalg.svd(_balanced(triangle, is_flat), full_matrices=False)

    gradient = finite_units * site.gradient
    if site.is_squares and site.l2 is None:  # Without squares, which may have underflowed.
        gradient = 2 * length * (finite_units * linear.pull(divide(linear.residuals, length)))
        site.root = length
    # A small factor has less rounding.
    is_small = linear.residuals.size <= _FEW_ROWS and weights.size <= _FEW_WEIGHTS
    least = FLAT * site.epsilon * (0.5 if is_small else jnp.maximum(1, sensitivities[0] / 2))
    slopes, is_redundant = directions @ gradient, sensitivities < least
    inverse = jnp.where(is_redundant, 0, 1 / sensitivities)
    step = finite_units * (slopes * inverse * inverse @ directions)
    newton = Newton(step, norm(slopes * inverse), units)

    # The Jacobian's own rounding tilts its least sensitive direction towards the residuals.
    tilt = jnp.minimum(2 * site.epsilon * inverse.max(), _MOST_TILT)
    is_level = newton.gain <= jnp.hypot(site.allowed_gain(newton), tilt * site.root)
    # Only the redundant weights need the gap, so that the others may be ill-conditioned.
    is_involved = jnp.any(is_redundant[:, None] & (jnp.abs(directions) > 0.02), axis=0)
    involved = jnp.linalg.svd(_balanced(triangle, is_flat | ~is_involved), compute_uv=False)
    is_level &= site.has_gap(is_redundant, involved)
    is_level &= norm(is_redundant * slopes) <= 8 * site.epsilon * site.root
    # A curved valley of weights that cancel leads to infinity, and may fall too gently to be seen.
    flat = divide(is_redundant @ directions, norm(is_redundant @ directions)) * finite_units
    ahead = site.params_at(weights + norm(is_involved * weights / units) / 2 * flat)
    is_straight = norm(linear.push(flat, ahead)) <= 16 * FLAT * site.epsilon
    effects = is_involved * weights
    is_level &= is_straight | (16 * norm(triangle @ effects) >= norm(effects / units))
    # A sum of squares cannot fall below zero. Weights that cancel must not excuse a large one.
    size = jnp.minimum(norm(weights / units), 8 * norm(triangle @ weights))
    is_exact = site.is_squares & (site.root <= 2 * site.epsilon * size)
    in_origin = linear.residuals_at(site.params_at(jnp.zeros_like(weights)))
    is_exact |= site.is_squares & site.is_at_origin & jnp.all(in_origin == 0)
    return Finding.first_of(
        so_far.is_idle | (is_flat & site.is_free),
        (is_exact, Reason.MINIMUM),
        (~is_level, so_far.reason),
        (is_redundant.any(), Reason.REDUNDANT),
    )


def by_rank(site: Site, so_far: Finding) -> Finding:
    """Weights that are redundant leave the Jacobian with the same rank everywhere."""
    linear = site.linearized()

    def rank(weights: jax.Array) -> jax.Array:
        triangle = _curvature_root(site, linear, site.params_at(weights))
        balanced = _balanced(triangle, so_far.is_idle | ~site.is_free)
        values = jnp.linalg.svd(jnp.where(all_finite(balanced), balanced, 0), compute_uv=False)
        return jnp.sum(values > 16 * FLAT * site.epsilon)

    ranks = jax.lax.map(rank, jnp.concatenate([site.weights[None], elsewhere(site, 0)]))
    return Finding.first_of(so_far.is_idle, (ranks.max() > ranks[0], Reason.PLATEAU))


def _curvature_root(site: Site, linear: Linearization, params: PyTree) -> jax.Array:
    triangle = triangle_of(linear, params)
    if site.l2 is not None:
        triangle = with_diagonal(triangle, jnp.sqrt(site.l2).astype(triangle.dtype) * site.is_free)
    return 2**0.5 * triangle


def _balanced(triangle: jax.Array, is_left_out: jax.Array) -> jax.Array:
    """With columns of length one. Those that are left out get an axis of their own."""
    columns = jnp.where(is_left_out, 0, divide(triangle, column_lengths(triangle)))
    return jnp.concatenate([columns, jnp.diag(is_left_out.astype(triangle.dtype))])
