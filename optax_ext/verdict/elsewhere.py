"""Other places than the one that is judged. They tell what is redundant from what is stuck."""

import jax
import jax.numpy as jnp

from optax_ext.vectors import divide
from optax_ext.verdict.finding import Finding, Reason
from optax_ext.verdict.site import Site

_SPREADS = (0.3, 1.0, 3.0, 8.0) * 16  # Of the logarithms of the weights.


def elsewhere(site: Site, seed: int) -> jax.Array:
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


def by_use(site: Site, so_far: Finding) -> Finding:
    """A weight that the loss never uses has no effect at other places either."""
    places = jnp.concatenate([site.weights[None], elsewhere(site, 0)[1:]])
    changed = jnp.where(so_far.is_idle, elsewhere(site, 1), places)
    before, after = jax.lax.map(site.value_at, jnp.concatenate([places, changed])).reshape(2, -1)
    is_used = jnp.any(jnp.abs(after - before) > 0) | jnp.all(so_far.is_idle | ~site.is_free)
    reason = jnp.where(is_used, Reason.PLATEAU, Reason.MINIMUM)
    return so_far._replace(reason=reason.astype(jnp.int32))


def are_symmetries(site: Site, vectors: jax.Array, units: jax.Array) -> jax.Array:
    """For each vector, whether it has no slope at other places, as a shift or as a scaling."""
    directions = jnp.where(jnp.abs(vectors) > 1e-3, vectors, 0) * units

    def has_slope(place: jax.Array) -> jax.Array:
        _, gradient = site.evaluated_at(place)
        terms = jnp.stack([gradient, gradient * divide(place, site.weights)])[:, None] * directions
        return jnp.abs(terms.sum(axis=2)) > 0.005 * jnp.abs(terms).sum(axis=2)

    # Rounding spoils the slopes at a few far places.
    is_broken = jax.lax.map(has_slope, elsewhere(site, 0)).sum(axis=0) > 2
    is_broken = is_broken.at[1].max(jnp.any((directions != 0) & (site.weights == 0), axis=1))
    return ~is_broken.all(axis=0)
