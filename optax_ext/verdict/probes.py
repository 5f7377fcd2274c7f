"""What the loss does along a direction. Derivatives cannot see a plateau or an inflection."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_ext.verdict.site import Site

_MAX_TRIES = 28


class Probe(NamedTuple):
    """Of the first clear change of the loss on each side."""

    falls: jax.Array  # On a side.
    rises: jax.Array  # On both.
    is_level: jax.Array  # Neither side has a change.
    follows_model: jax.Array  # Both sides rise as the curvature says.
    distance: jax.Array  # To the farther change.


class _Search(NamedTuple):
    """A bisection of the distance's logarithm."""

    near: jax.Array
    trial: jax.Array
    far: jax.Array
    change: jax.Array  # At `far`, as a multiple of a clear one. Zero if there has been none.
    tries: jax.Array


def probe(
    site: Site, direction: jax.Array, allowed_gain: jax.Array, reach: jax.Array | float = jnp.inf
) -> Probe:
    """`direction` has a curvature of one, as far as that is known. A zero direction is level."""
    clear = jnp.maximum(8 * allowed_gain**2, 16 * site.tiny)
    expected = jnp.log2(8 * clear) / 2  # There the model has risen by four clear changes.
    span = 0.75 * jnp.finfo(direction.dtype).maxexp
    farthest = jnp.minimum(expected + span, jnp.log2(reach))

    def side(sign: jax.Array) -> _Search:
        def bisect(search: _Search) -> _Search:
            moved = site.weights + sign * jnp.exp2(search.trial) * direction
            change = (site.value_at(moved) - site.value) / clear
            is_level = jnp.abs(change) < 1
            near = jnp.where(is_level, search.trial, search.near)
            far = jnp.where(is_level, search.far, search.trial)
            # Far out, the loss may overflow or be level again, so the first strides are short.
            stride = 2.0**search.tries
            trial = jnp.clip((near + far) / 2, search.trial - stride, search.trial + stride)
            change = jnp.where(is_level, search.change, change)
            return _Search(near, trial, far, change, search.tries + 1)

        def goes_on(search: _Search) -> jax.Array:
            has_found = (search.change != 0) & (jnp.abs(search.change) < 16)
            return ~has_found & (search.tries < _MAX_TRIES) & (search.far - search.near > 0.1)

        first = jnp.minimum(expected, farthest)
        near = jnp.where(jnp.any(direction != 0), first - span, farthest)
        start = _Search(near, first, farthest, jnp.zeros_like(first), jnp.zeros_like(first))
        return jax.lax.while_loop(goes_on, bisect, start)

    ends = jax.lax.map(side, jnp.array([1, -1], direction.dtype))
    rises = jnp.all(ends.change > 0)
    return Probe(
        falls=jnp.any(ends.change < 0),
        rises=rises,
        is_level=jnp.all(ends.change == 0),
        follows_model=rises & jnp.all(ends.tries == 1) & (expected < farthest),
        distance=jnp.exp2(ends.far.max()),
    )
