"""The look that settles most runs: Newton's step, and the loss along single weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext.curvature.derivatives import balanced_hessian
from optax_ext.vectors import all_finite, norm
from optax_ext.verdict.finding import Finding, Reason
from optax_ext.verdict.probes import Probe, probe
from optax_ext.verdict.site import Newton, Site

_RESOLVED = 0.6  # The power of epsilon above which an eigenvalue is clearly no rounding.


class Spectrum(NamedTuple):
    """Of the Hessian in the weights' own units. A weight without any curvature is given one."""

    values: jax.Array
    vectors: jax.Array
    units: jax.Array
    is_flat: jax.Array  # The weights without curvature of their own.
    is_crossed: jax.Array  # Those of them that change another's slope.


def spectrum(site: Site) -> Spectrum:
    hessian, units = balanced_hessian(site.hessian_product(), site.weights, columns_at_once=None)
    hessian = jnp.where(jnp.isinf(units), 0, hessian)  # All of it is zero.
    is_flat = jnp.diagonal(hessian) == 0
    curved = jnp.where(is_flat | is_flat[:, None], np.eye(len(units), dtype=units.dtype), hessian)
    is_crossed = is_flat & jnp.any(hessian != 0, axis=0)
    values, vectors = jnp.linalg.eigh(curved)
    return Spectrum(values, vectors, jnp.where(is_flat, jnp.inf, units), is_flat, is_crossed)


def at_a_glance(site: Site) -> Finding:
    """Confirms only the plainest minimum of those that `by_hessian` does, in half the kernels."""
    values, vectors, units, is_flat, _ = spectrum(site)
    inverse_roots = jax.lax.rsqrt(values)
    gain = norm((units * site.gradient) @ vectors * inverse_roots)
    least = site.least_gain(site.rounding(units))
    steps = 8 * least * jnp.vstack([jnp.diag(units), units * vectors[:, 0] * inverse_roots[0]])
    rises = jax.lax.map(site.value_at, site.weights + jnp.vstack([steps, -steps])) - site.value
    modelled = 32 * least**2
    is_plain = (values[0] > site.epsilon**_RESOLVED) & (gain <= least) & (least**2 > site.tiny)
    is_plain &= jnp.all((rises > modelled / 4) & (rises < 4 * modelled))
    return Finding.first_of(jnp.zeros_like(is_flat), (~is_plain, Reason.NONE))


def by_hessian(site: Site) -> Finding:
    values, vectors, units, is_flat, is_crossed = spectrum(site)
    finite_units = jnp.where(is_flat, 0, units)
    roots = jnp.sqrt(jnp.maximum(jnp.abs(values), site.epsilon))
    shares = (finite_units * site.gradient) @ vectors / roots
    newton = Newton(finite_units * (vectors @ (shares / roots)), norm(shares), units)
    allowed = site.allowed_gain(newton)

    lengths = jnp.where(is_flat, 1, units) * site.is_free
    directions = jnp.vstack([jnp.diag(lengths), finite_units * vectors[:, 0] / roots[0]])
    probes = jax.lax.map(lambda direction: probe(site, direction, allowed), directions)
    axial, softest = Probe(*(x[:-1] for x in probes)), Probe(*(x[-1] for x in probes))

    resolved = site.epsilon**_RESOLVED
    # In a curved valley, a small offset from the floor passes for curvature along it.
    is_definite = (values[0] > resolved) & (softest.follows_model | (values[0] > 0.01))
    # A weight whose slope would underflow is in its place only if the loss rises close by.
    is_close = axial.distance * lengths <= site.epsilon**0.5 * jnp.abs(site.weights)
    is_pinned = axial.rises & (is_close | (site.weights == 0))
    is_blind = jnp.any(site.is_lost_in_underflow(units) & ~is_pinned)
    # At a kink the slope never vanishes, and only for one weight do both sides prove a minimum.
    has_slope = jnp.any(is_flat & (site.gradient != 0)) & (len(units) > 1)
    is_still = is_flat & (site.gradient == 0)
    is_idle = site.is_free & ~axial.rises & (is_still | ~axial.falls) & all_finite(values)
    return Finding.first_of(
        is_idle & ~is_blind,
        (~all_finite(site.gradient), Reason.NON_FINITE),
        (~all_finite(values), Reason.UNRESOLVED),
        (is_blind, Reason.UNDERFLOW),
        ((values[0] < -resolved) & softest.falls, Reason.SADDLE),
        (jnp.any(is_crossed & axial.rises), Reason.SADDLE),
        (jnp.any(is_idle & ~axial.is_level), Reason.PLATEAU),
        (has_slope | axial.falls.any() | (is_definite & (newton.gain > allowed)), Reason.SLOPE),
        (~is_definite | (jnp.any(is_flat & axial.rises) & (len(units) > 1)), Reason.UNRESOLVED),
    )
