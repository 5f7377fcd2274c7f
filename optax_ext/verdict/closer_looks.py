"""The looks for a place where the Hessian, as a matrix, loses some direction in its rounding.

A direction's *sensitivity* is the root of its curvature, in the weights' own units.
"""

from typing import Any

import jax
import jax.numpy as jnp

from optax_ext.checks import PyTree
from optax_ext.curvature.jacobian import Linearization
from optax_ext.curvature.orthogonal import column_lengths, triangle_of, with_diagonal
from optax_ext.objectives.objective import Structured
from optax_ext.vectors import all_finite, divide, dot, norm
from optax_ext.verdict.finding import Finding, Reason
from optax_ext.verdict.first_look import spectrum
from optax_ext.verdict.probes import probe
from optax_ext.verdict.site import Newton, Site

_FLAT = 6  # A sensitivity below this many epsilons is rounding.
_MOST_TILT = 0.03  # Excuses a loss that is 0.05% above its minimum.
_FEW_ROWS = 1000
_MIXTURES = 16
_SPREADS = (0.3, 1.0, 3.0, 8.0) * 16  # Of the logarithms of the weights at other places.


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
    # The factor of few rows has less rounding.
    least = _FLAT * site.epsilon / (2 if linear.residuals.size <= _FEW_ROWS else 1)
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
    is_level &= _has_gap(site, is_redundant, involved)
    is_level &= norm(is_redundant * slopes) <= 8 * site.epsilon * site.root
    # A curved valley of weights that cancel leads to infinity, and may fall too gently to be seen.
    flat = divide(is_redundant @ directions, norm(is_redundant @ directions)) * finite_units
    ahead = site.params_at(weights + norm(is_involved * weights / units) / 2 * flat)
    is_straight = norm(linear.push(flat, ahead)) <= 16 * _FLAT * site.epsilon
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
        return jnp.sum(values > 16 * _FLAT * site.epsilon)

    ranks = jax.lax.map(rank, jnp.concatenate([site.weights[None], _elsewhere(site, 0)]))
    return Finding.first_of(so_far.is_idle, (ranks.max() > ranks[0], Reason.PLATEAU))


def by_conjugate_directions(site: Site, so_far: Finding) -> Finding:
    """The curvature along each of a set of directions keeps twice the digits of the matrix."""
    (_, eigenvectors, units, is_flat, _), weights = spectrum(site), site.weights
    finite_units = jnp.where(is_flat, 0, units)
    vectors, sensitivities, scales = _conjugated(
        site, eigenvectors.T[::-1] * ~is_flat, finite_units
    )
    slopes, size = vectors @ (finite_units * site.gradient), norm(weights / units)
    step = finite_units * (slopes * scales * scales @ vectors)
    allowed = site.allowed_gain(Newton(step, norm(slopes * scales), units))

    lengths = 1 / jnp.maximum(sensitivities, site.epsilon)
    # Past the size of the weights, their rounding would pass for a change.
    reaches = jnp.where((scales == 0) & (size > 0), size / 2 / lengths, jnp.inf)
    # Weights that each rise without curvature may still fall together.
    mixtures = jax.random.normal(jax.random.key(0), (_MIXTURES, weights.size), weights.dtype)
    mixtures *= is_flat & site.is_free & ~so_far.is_idle
    directions = jnp.concatenate([finite_units * vectors * lengths[:, None], mixtures])
    reaches = jnp.pad(reaches, (0, _MIXTURES), constant_values=jnp.inf)
    probes = jax.lax.map(lambda x: probe(site, x[0], allowed, x[1]), (directions, reaches))

    def falls_on_a_curve(step: jax.Array) -> jax.Array:
        """Whether the other weights can more than undo the rise."""
        slopes = vectors @ (finite_units * site.gradient_at(weights + step))
        return norm(slopes * scales) ** 2 / 2 > site.value_at(weights + step) - site.value

    rises, distances = probes.rises[-_MIXTURES:], probes.distance[-_MIXTURES:, None]
    falls = probes.falls.any() | jnp.any(
        rises & jax.lax.map(falls_on_a_curve, distances * mixtures)
    )

    is_real = jnp.any(vectors != 0, axis=1)
    # Beside the floor of a curved valley, even a level one has a slope and a curvature. The bend
    # shows in how much sooner than the model the loss rises, and bounds that false curvature.
    offset = jnp.hypot(norm(slopes * scales), site.rounding(units))
    is_curved = probes.rises & (offset * (8 * allowed / probes.distance) ** 2 < allowed / 2)
    is_curved = (scales > 0) & (probes.follows_model | is_curved)[: weights.size]
    is_redundant = is_real & ~is_curved
    gain = norm(is_curved * slopes * scales)
    offset = jnp.hypot(gain, site.rounding(units))
    noise = 8 * site.epsilon * site.root + 4 * divide(offset**2, size)
    is_clear = _has_gap(site, is_redundant, jnp.where(is_real, sensitivities, 1))
    is_clear &= norm(is_redundant * slopes) <= noise
    # A valley that falls too gently to be seen looks the same here, but not elsewhere.
    is_symmetric = _are_symmetries(site, is_redundant[:, None] * vectors, finite_units)
    is_clear &= is_symmetric | (site.root <= 2 * site.rounding(units))
    # For residuals, `by_jacobian` had the better test of redundant weights.
    if isinstance(site.question.loss.objective, Structured):
        is_clear &= ~is_redundant.any()
    return Finding.first_of(
        so_far.is_idle,
        (~all_finite(sensitivities), Reason.UNRESOLVED),
        (falls | (gain > allowed), Reason.SLOPE),
        (~is_clear, Reason.UNRESOLVED),
    )


def _conjugated(site: Site, vectors: jax.Array, units: jax.Array) -> tuple[jax.Array, ...]:
    """By Gram-Schmidt: unit vectors, their sensitivities, and the inverses of those not flat."""
    product = site.hessian_product()

    def conjugate(earlier: tuple[jax.Array, jax.Array], index: jax.Array) -> tuple[Any, Any]:
        basis, images = earlier
        vector = vectors[index] - (images @ vectors[index]) @ basis
        vector = divide(vector, norm(vector))
        image = units * product(units * vector)
        curvature = dot(vector, image)
        scale = jnp.where(curvature > (_FLAT * site.epsilon) ** 2, jax.lax.rsqrt(curvature), 0)
        earlier = basis.at[index].set(scale * vector), images.at[index].set(scale * image)
        return earlier, (vector, jnp.sqrt(jnp.abs(curvature)), scale)

    zeros = jnp.zeros_like(vectors)
    return jax.lax.scan(conjugate, (zeros, zeros), jnp.arange(len(vectors)))[1]


def by_use(site: Site, so_far: Finding) -> Finding:
    """A weight that the loss never uses has no effect at other places either."""
    places = jnp.concatenate([site.weights[None], _elsewhere(site, 0)[1:]])
    changed = jnp.where(so_far.is_idle, _elsewhere(site, 1), places)
    before, after = jax.lax.map(site.value_at, jnp.concatenate([places, changed])).reshape(2, -1)
    is_used = jnp.any(jnp.abs(after - before) > 0) | jnp.all(so_far.is_idle | ~site.is_free)
    reason = jnp.where(is_used, Reason.PLATEAU, Reason.MINIMUM)
    return so_far._replace(reason=reason.astype(jnp.int32))


def _curvature_root(site: Site, linear: Linearization, params: PyTree) -> jax.Array:
    triangle = triangle_of(linear, params)
    if site.l2 is not None:
        triangle = with_diagonal(triangle, jnp.sqrt(site.l2).astype(triangle.dtype) * site.is_free)
    return 2**0.5 * triangle


def _balanced(triangle: jax.Array, is_left_out: jax.Array) -> jax.Array:
    """With columns of length one. Those that are left out get an axis of their own."""
    columns = jnp.where(is_left_out, 0, divide(triangle, column_lengths(triangle)))
    return jnp.concatenate([columns, jnp.diag(is_left_out.astype(triangle.dtype))])


def _are_symmetries(site: Site, vectors: jax.Array, units: jax.Array) -> jax.Array:
    """Whether each vector is a shift, or else a scaling, that has no slope at other places."""
    directions = jnp.where(jnp.abs(vectors) > 1e-3, vectors, 0) * units

    def has_slope(place: jax.Array) -> jax.Array:
        gradient = site.gradient_at(place)
        terms = jnp.stack([gradient, gradient * divide(place, site.weights)])[:, None] * directions
        return jnp.abs(terms.sum(axis=2)) > 0.005 * jnp.abs(terms).sum(axis=2)

    # Rounding spoils the slopes at a few far places.
    is_broken = jax.lax.map(has_slope, _elsewhere(site, 0)).sum(axis=0) > 2
    is_broken = is_broken.at[1].max(jnp.any((directions != 0) & (site.weights == 0), axis=1))
    return ~is_broken.all(axis=0).any()


def _has_gap(site: Site, is_flat: jax.Array, sensitivities: jax.Array) -> jax.Array:
    """Whether a wide gap parts the flat directions from the others, if there are any.

    Without one they are only the end of a falling series, as for a polynomial of high degree.
    """
    return ~is_flat.any() | jnp.all(is_flat | (sensitivities > 8 * site.epsilon**0.5))


def _elsewhere(site: Site, seed: int) -> jax.Array:
    """Places near and far, where the weights have other sizes, and some have other signs."""
    weights, spreads = site.weights, jnp.array(_SPREADS, site.weights.dtype)[:, None]
    shape = 3, len(spreads), weights.size
    sizes, signs, picks = jax.random.normal(jax.random.key(seed), shape, weights.dtype)
    # To leave a plateau, many weights may have to shrink together.
    together = jnp.where(jnp.arange(len(spreads))[:, None] < 8, -jnp.abs(sizes) - 1, sizes)
    factors = jnp.exp(spreads * together) * jnp.sign(signs + 1 / spreads)
    # Or some must stay, as the centre of a peak does while its width changes.
    stays = (jnp.arange(len(spreads))[:, None] >= 16) & (picks > 0)
    return jnp.where(weights == 0, 1, weights) * jnp.where(stays, 1, factors)
