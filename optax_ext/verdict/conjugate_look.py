"""A closer look at any loss: the curvature along a direction has twice the digits of the matrix."""

from typing import Any

import jax
import jax.numpy as jnp

from optax_ext.objectives.objective import Structured
from optax_ext.vectors import all_finite, divide, dot, norm
from optax_ext.verdict.elsewhere import are_symmetries
from optax_ext.verdict.finding import Finding, Reason
from optax_ext.verdict.first_look import spectrum
from optax_ext.verdict.probes import Probe, probe
from optax_ext.verdict.site import FLAT, Newton, Site

_MIXTURES = 16


def by_conjugate_directions(site: Site, so_far: Finding) -> Finding:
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
    along, mixed = (
        Probe(*(x[:-_MIXTURES] for x in probes)),
        Probe(*(x[-_MIXTURES:] for x in probes)),
    )

    def falls_on_a_curve(step: jax.Array) -> jax.Array:
        """Whether the other weights can more than undo the rise."""
        value, gradient = site.evaluated_at(weights + step)
        return norm(vectors @ (finite_units * gradient) * scales) ** 2 / 2 > value - site.value

    # Along a symmetry, any change of the loss is rounding.
    is_symmetry = (sensitivities < 0.01) & are_symmetries(site, vectors, finite_units)
    falls = jnp.any(along.falls & ~is_symmetry) | mixed.falls.any()
    falls |= jnp.any(
        mixed.rises & jax.lax.map(falls_on_a_curve, mixed.distance[:, None] * mixtures)
    )

    # Beside the floor of a curved valley, even a level one has a slope and a curvature. The bend
    # shows in how much sooner than the model the loss rises, and bounds that false curvature.
    offset = jnp.hypot(norm(slopes * scales), site.rounding(units))
    is_curved = along.rises & (offset * (8 * allowed / along.distance) ** 2 < allowed / 2)
    is_curved = (scales > 0) & (along.follows_model | (is_curved & ~is_symmetry))
    gain = norm(is_curved * slopes * scales)

    is_real = jnp.any(vectors != 0, axis=1)
    is_redundant, offset = is_real & ~is_curved, jnp.hypot(gain, site.rounding(units))
    noise = 8 * site.epsilon * site.root + 4 * divide(offset**2, size)
    is_clear = norm(is_redundant * slopes) <= noise
    is_noise = is_symmetry & (sensitivities < site.epsilon**0.5)
    is_clear &= site.has_gap(is_redundant, jnp.where(is_real & ~is_noise, sensitivities, 1))
    # A valley that falls too gently to be seen looks the same here, but not elsewhere.
    is_clear &= jnp.all(is_symmetry | ~is_redundant) | (site.root <= 2 * site.rounding(units))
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
        scale = jnp.where(curvature > (FLAT * site.epsilon) ** 2, jax.lax.rsqrt(curvature), 0)
        earlier = basis.at[index].set(scale * vector), images.at[index].set(scale * image)
        return earlier, (vector, jnp.sqrt(jnp.abs(curvature)), scale)

    zeros = jnp.zeros_like(vectors)
    return jax.lax.scan(conjugate, (zeros, zeros), jnp.arange(len(vectors)))[1]
