"""The look that settles most runs: Newton's step, and the loss along single weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext.curvature.derivatives import balanced_hessian, estimated_units
from optax_ext.curvature.krylov import truncated_cg
from optax_ext.vectors import all_finite, dot, norm, random_signs
from optax_ext.verdict.finding import Finding, Reason
from optax_ext.verdict.probes import Probe, probe
from optax_ext.verdict.site import Newton, Site

_MAX_PRODUCTS, _SADDLE_PRODUCTS = 200, 20
_PROBED_WEIGHTS = 8  # Of a large model.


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


def by_hessian(site: Site) -> Finding:
    (values, vectors, units, is_flat, is_crossed), size = spectrum(site), site.weights.size
    finite_units = jnp.where(is_flat, 0, units)
    roots = jnp.sqrt(jnp.maximum(jnp.abs(values), site.epsilon))
    shares = (finite_units * site.gradient) @ vectors / roots
    newton = Newton(finite_units * (vectors @ (shares / roots)), norm(shares), units)
    allowed = site.allowed_gain(newton)

    axes = jnp.diag(jnp.where(is_flat, 1, units) * site.is_free)
    directions = jnp.concatenate([axes, (finite_units * vectors[:, 0] / roots[0])[None]])
    probes = jax.lax.map(lambda direction: probe(site, direction, allowed), directions)
    axial, softest = (jax.tree.map(lambda x: x[part], probes) for part in (slice(size), size))  # noqa: B023

    resolved = site.epsilon**0.6
    # In a curved valley, a small offset from the floor passes for curvature along it.
    is_definite = (values[0] > resolved) & (softest.follows_model | (values[0] > 0.01))
    # A weight whose slope would underflow is in its place only if the loss rises close by.
    is_close = axial.distance * jnp.where(is_flat, 1, units) <= site.epsilon**0.5 * jnp.abs(
        site.weights
    )
    is_seen = (
        (axial.rises & (is_close | (site.weights == 0)))
        | ~site.is_free
        | _has_slope_in_range(site, units)
    )
    is_blind = site.has_underflowed & ~is_seen.all()
    # At a kink the slope never vanishes, and only for one weight do both sides prove a minimum.
    has_slope = jnp.any(is_flat & (site.gradient != 0)) & (size > 1)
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
        (~is_definite | (jnp.sum(is_flat & axial.rises) > 1), Reason.UNRESOLVED),
    )


def by_products(site: Site) -> Finding:
    """For many weights: conjugate gradients, which give up once the gain is too large."""
    product, weights = site.hessian_product(), site.weights
    units = estimated_units(product, weights)
    is_flat = jnp.isinf(units)
    finite_units = jnp.where(is_flat, 0, units)
    gradient, rounding = finite_units * site.gradient, site.rounding(units)
    least = site.least_gain(rounding)

    # The gradient can miss a saddle, so a second solve starts from noise. The shifts keep the
    # rounding in flat directions from passing for negative curvature.
    shifts = jnp.array([8 * site.epsilon, site.epsilon**0.5], weights.dtype)

    def solve(is_open: jax.Array, problem: tuple[jax.Array, ...]) -> tuple[jax.Array, tuple]:
        rhs, shift, products, tolerance, most = problem
        end = truncated_cg(
            lambda v: finite_units * product(finite_units * v) + shift * v,
            rhs,
            tolerance,
            products * is_open,
            max_decrease=most,
        )
        return end.decrease < most, (end.solution, norm(end.residual), end.is_inside)

    # A step of the tolerance's length may gain this much.
    most = jnp.maximum(
        least, 4 * jnp.maximum(site.question.tolerance, site.epsilon**0.5) * norm(weights / units)
    )
    length = jnp.maximum(norm(gradient), site.tiny)
    problems = (
        jnp.stack([gradient, random_signs(weights.shape) * ~is_flat]),
        shifts,
        jnp.array([_MAX_PRODUCTS, _SADDLE_PRODUCTS]),
        jnp.stack([least / length * shifts[0] ** 0.5 / 4, jnp.zeros_like(least) + site.epsilon]),
        jnp.stack([(most / length) ** 2, jnp.inf]),
    )
    _, (solutions, residuals, are_inside) = jax.lax.scan(solve, jnp.ones((), bool), problems)
    # What the solve has left could all lie in the flattest direction.
    found = jnp.sqrt(length) * jnp.sqrt(jnp.abs(dot(gradient / length, solutions[0])))
    gain = jnp.hypot(found, residuals[0] / shifts[0] ** 0.5)
    is_solved = gain <= jnp.maximum(2 * found, least)
    allowed = site.allowed_gain(Newton(finite_units * solutions[0], gain, units))
    allowed = jnp.where(is_solved, allowed, least)

    # A weight on a plateau has little curvature for its size.
    is_candidate = ~is_flat & (weights != 0)
    _, weakest = jax.lax.top_k(
        jnp.where(is_candidate, -jnp.abs(weights) / units, -jnp.inf), _PROBED_WEIGHTS
    )

    def along(index: jax.Array) -> Probe:
        axis = jax.nn.one_hot(index, weights.size, dtype=weights.dtype)
        return probe(site, axis * finite_units * (gain <= allowed), allowed)

    axial = jax.lax.map(along, weakest)
    is_weak = ~axial.rises & ~axial.falls & (gain <= allowed) & ~is_flat[weakest]
    is_idle = (is_flat & site.is_free & (site.gradient == 0)).at[weakest].max(is_weak)
    # A sum of squares cannot fall below zero.
    is_exact = site.is_squares & (site.root <= 2 * rounding) & (rounding > site.tiny**0.4)
    return Finding.first_of(
        is_idle,
        (~all_finite(site.gradient), Reason.NON_FINITE),
        (is_exact, Reason.MINIMUM),
        (
            site.has_underflowed & ~jnp.all(~site.is_free | _has_slope_in_range(site, units)),
            Reason.UNDERFLOW,
        ),
        (
            jnp.any(is_flat & (site.gradient != 0)) | axial.falls.any() | (found > allowed),
            Reason.SLOPE,
        ),
        (~are_inside[1], Reason.SADDLE),
        (is_weak.any(), Reason.PLATEAU),
        (~(gain <= allowed), Reason.UNRESOLVED),
    )


def _has_slope_in_range(site: Site, units: jax.Array) -> jax.Array:
    """For each weight, whether the slope would show a small error of it without underflow."""
    slope = site.epsilon * jnp.abs(site.weights) / units / units
    is_in_range = (slope > site.tiny) | (site.weights == 0) | site.is_at_origin
    # Where the other weights are of ordinary size, a flat one is just unused.
    return jnp.where(jnp.isinf(units), site.rounding(units) > site.tiny**0.4, is_in_range)
