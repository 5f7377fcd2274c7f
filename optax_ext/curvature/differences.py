"""Central differences that find their own step, for what JAX cannot differentiate."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_ext.vectors import all_finite, divide, norm

_SHRINKING = 2**0.5 + 2  # Irrational, or steps that span whole periods of a sine would agree.
_MAX_STEPS = 32
_ROUGHLY = 0.05  # Two quotients that are further apart are no evidence at all.


class _Search(NamedTuple):
    step: jax.Array  # The next one to try.
    last: jax.Array  # The quotient for the step before.
    best: jax.Array
    error: jax.Array  # Of `best`, relative.
    is_open: jax.Array


def difference(
    function: Callable[[jax.Array], jax.Array],
    point: jax.Array,
    epsilon: float,
    vector: jax.Array,
    known: jax.Array | None = None,
) -> jax.Array:
    """The derivative of `function` along `vector`, or `known` if that is finite.

    The size of a weight does not tell over what distance the function bends. So the step starts
    long, and shrinks until two quotients agree, or until rounding drives them apart again.
    """
    length = norm(vector)
    unit = divide(vector, length)
    longest = _SHRINKING * epsilon ** (1 / 3) * jnp.maximum(norm(point), 1)
    shortest = jnp.maximum(epsilon * norm(point * unit), longest * _SHRINKING**-_MAX_STEPS)

    def shrink(search: _Search) -> _Search:
        offsets = jnp.stack([search.step, -search.step])
        ahead, behind = jax.lax.map(lambda offset: function(point + offset * unit), offsets)
        quotient = (ahead - behind) / (2 * search.step)
        # Two zeros give NaN, and so no agreement: both steps may have leapt onto a plateau.
        error = norm(quotient - search.last) / norm(quotient)
        is_better = error < search.error
        is_done = (error < epsilon**0.5) | (~is_better & (search.error < epsilon ** (1 / 3)))
        return _Search(
            step=search.step / _SHRINKING,
            last=quotient,
            best=jnp.where(is_better | ~all_finite(search.best), quotient, search.best),
            error=jnp.where(is_better, error, search.error),
            is_open=~is_done & (length > 0) & (search.step > _SHRINKING * shortest),
        )

    unknown = jnp.full_like(point, jnp.nan)
    is_needed = jnp.ones((), bool) if known is None else ~all_finite(known)
    start = _Search(longest, unknown, unknown, jnp.full_like(longest, _ROUGHLY), is_needed)
    found = length * jax.lax.while_loop(lambda search: search.is_open, shrink, start).best
    return found if known is None else jnp.where(is_needed, found, known)
