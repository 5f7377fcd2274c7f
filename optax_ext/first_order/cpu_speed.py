"""Ways round what XLA's CPU compiler does slowly. None changes a result beyond rounding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext.checks import Scalar


def written_after(first: jax.Array, then: jax.Array) -> jax.Array:
    """`then`, made to depend on `first`.

    If `first` reads the array that `then` replaces, XLA copies it unless it sees this order.
    """
    never = first.ravel()[:1].sum() > jnp.inf
    return jnp.where(never, 0, then)


def clipped(x: jax.Array, least: Scalar, most: Scalar) -> jax.Array:
    """`jnp.clip`, which XLA would repeat in each reader, and copy the old `x` to let it."""
    return jnp.where(x > most, most, jnp.maximum(x, least)).astype(x.dtype)


def root_of_one_plus(x: jax.Array, p: Scalar) -> jax.Array:
    """`(1 + x)^(1/p)` for `x` in [0, 1]. In float32 a polynomial is as exact, and much quicker."""
    if x.dtype != jnp.float32 or not isinstance(p, int | float) or p <= 2:
        return fast_power(1 + x, 1 / p)
    series = np.polynomial.Chebyshev.interpolate(
        lambda x: np.expm1(np.log1p(x) / p) / x, 7, domain=(0, 1)
    )
    terms = series.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()
    return 1 + x * functools.reduce(lambda total, term: total * x + term, terms)


def fast_power(base: jax.Array, exponent: Scalar) -> jax.Array:
    """For a base that is not negative. XLA's general power is not vectorised on the CPU."""
    if isinstance(exponent, int | float):
        if float(exponent).is_integer():
            return base ** int(exponent)
        if exponent == 0.5:
            return jnp.sqrt(base)
    return jnp.where(base == 1, 1, jnp.exp(exponent * jnp.log(base)))
