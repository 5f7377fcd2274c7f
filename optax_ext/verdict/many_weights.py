"""The first look for more weights than a Hessian is worth: by conjugate gradients."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_ext.curvature.derivatives import Product, estimated_units
from optax_ext.curvature.krylov import Iterate, truncated_cg
from optax_ext.vectors import all_finite, dot, norm, random_signs
from optax_ext.verdict.finding import Finding, Reason
from optax_ext.verdict.probes import Probe, probe
from optax_ext.verdict.site import Newton, Site

_MAX_PRODUCTS, _SADDLE_PRODUCTS = 200, 20
_PROBED_WEIGHTS = 8


class _System(NamedTuple):
    rhs: jax.Array
    shift: jax.Array | float  # Keeps the rounding in flat directions from passing for a saddle.
    tolerance: jax.Array | float
    max_products: jax.Array | int
    max_decrease: jax.Array | float


def by_products(site: Site) -> Finding:
    product, weights = site.hessian_product(), site.weights
    units = estimated_units(product, weights)
    is_flat = jnp.isinf(units)
    finite_units = jnp.where(is_flat, 0, units)
    gradient, rounding = finite_units * site.gradient, site.rounding(units)
    least, length = site.least_gain(rounding), jnp.maximum(norm(gradient), site.tiny)
    shift, tolerance = 8 * site.epsilon, site.question.tolerance
    noise = jnp.maximum(16 * site.epsilon, tolerance) * site.root  # Of a redundant weight's slope.

    # Far from a minimum the solve ends at once, as no `allowed_gain` is larger than this.
    most = jnp.maximum(least, 4 * jnp.maximum(tolerance, site.epsilon**0.5) * norm(weights / units))
    most = jnp.where(site.is_at_origin, jnp.inf, most)
    accuracy = jnp.minimum(least * shift**0.5, noise) / 4
    # The gradient can miss a saddle, so a second solve starts from random signs.
    signs = (random_signs(weights.shape) * ~is_flat).astype(weights.dtype)
    newton, saddle = _solved_in_turn(
        lambda vector: finite_units * product(finite_units * vector),
        _System(gradient, shift, accuracy / length, _MAX_PRODUCTS, (most / length) ** 2),
        _System(signs, site.epsilon**0.5, site.epsilon, _SADDLE_PRODUCTS, jnp.inf),
    )
    found = jnp.sqrt(length) * jnp.sqrt(jnp.abs(dot(gradient / length, newton.solution)))
    # What the solve has left could all lie in the flattest direction.
    gain = jnp.hypot(found, norm(newton.residual) / shift**0.5)
    allowed = site.allowed_gain(Newton(finite_units * newton.solution, gain, units))
    allowed = jnp.where(gain <= 2 * found, allowed, least)
    is_level = gain <= allowed
    # A step that only the shift keeps short follows a slope whose curvature is out of sight.
    reach = norm(newton.solution)
    has_hidden_slope = (found < reach * (2 * shift) ** 0.5) & (shift * reach > noise)

    def along(index: jax.Array) -> Probe:
        axis = jax.nn.one_hot(index, weights.size, dtype=weights.dtype)
        return probe(site, axis * finite_units * is_level, allowed)

    # A weight on a plateau has little curvature for its size.
    sizes = jnp.where(is_flat | (weights == 0), jnp.inf, jnp.abs(weights) / units)
    _, weakest = jax.lax.top_k(-sizes, _PROBED_WEIGHTS)
    axial = jax.lax.map(along, weakest)
    is_weak = ~axial.rises & ~axial.falls & is_level & ~is_flat[weakest]
    has_slope = jnp.any(is_flat & (site.gradient != 0)) | axial.falls.any() | (found > allowed)
    # A sum of squares cannot fall below zero.
    is_exact = site.is_squares & (site.root <= 2 * rounding) & (rounding > site.tiny**0.4)
    return Finding.first_of(
        (is_flat & site.is_free & (site.gradient == 0)).at[weakest].max(is_weak),
        (~all_finite(site.gradient), Reason.NON_FINITE),
        (is_exact, Reason.MINIMUM),
        (site.is_lost_in_underflow(units).any(), Reason.UNDERFLOW),
        (has_slope, Reason.SLOPE),
        (~saddle.is_inside, Reason.SADDLE),
        (is_weak.any(), Reason.PLATEAU),
        (~is_level | has_hidden_slope, Reason.UNRESOLVED),
    )


def _solved_in_turn(product: Product, *systems: _System) -> list[Iterate]:
    """By one compiled solver. After a solve that reaches its `max_decrease`, none takes a step."""

    def solve(is_open: jax.Array, system: _System) -> tuple[jax.Array, Iterate]:
        end = truncated_cg(
            lambda vector: product(vector) + system.shift * vector,
            system.rhs,
            system.tolerance,
            system.max_products * is_open,
            max_decrease=system.max_decrease,
        )
        return is_open & (end.decrease < system.max_decrease), end

    dtype = systems[0].rhs.dtype
    stacked = jax.tree.map(lambda *parts: jnp.array(parts, dtype), *systems)
    _, ends = jax.lax.scan(solve, jnp.ones((), bool), stacked)
    return [Iterate(*parts) for parts in zip(*ends, strict=True)]
