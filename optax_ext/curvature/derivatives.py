"""Derivatives in whichever mode the function has.

A `custom_vjp` has no forward mode, and a `while_loop` has no reverse mode.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from optax_ext.checks import PyTree
from optax_ext.jaxprs import has_reverse_mode, has_second_derivative
from optax_ext.vectors import divide, flatten, norm, resolution, unflatten

Product = Callable[[jax.Array], jax.Array]


def value_and_grad(
    function: Callable[[PyTree], jax.Array], params: PyTree
) -> tuple[jax.Array, PyTree]:
    if has_reverse_mode(function, params):
        return jax.value_and_grad(function)(params)
    grad, value = jax.jacfwd(lambda p: (function(p),) * 2, has_aux=True)(params)
    return value, jax.tree.map(lambda g, p: jnp.asarray(g, p.dtype), grad, params)


def hessian_product(function: Callable[[PyTree], jax.Array], params: PyTree) -> Product:
    """Multiplies flat vectors by the Hessian of `function` at `params`."""
    weights = flatten(params)

    def gradient(weights: jax.Array) -> jax.Array:
        return flatten(value_and_grad(function, unflatten(weights, params))[1])

    if has_second_derivative(function, params):
        return jax.linearize(gradient, weights)[1]

    # Not reverse over reverse: custom rules often hold solver loops or callbacks, which have no
    # derivatives of their own. A central difference keeps two thirds of the digits.
    length = norm(weights)
    reach = resolution(params) ** (1 / 3) * jnp.where(length > 0, length, 1)

    def difference(vector: jax.Array) -> jax.Array:
        size = norm(vector)
        offset = reach * divide(vector, size)
        return (gradient(weights + offset) - gradient(weights - offset)) * (size / (2 * reach))

    return difference


def balanced_hessian(
    product: Product, like: jax.Array, columns_at_once: int | None
) -> tuple[jax.Array, jax.Array]:
    """The whole Hessian in the units that make its diagonal ±1, and those units.

    The rounding of its large entries then spares the small ones.
    """
    hessian = jax.lax.map(
        lambda index: product(jax.nn.one_hot(index, like.size, dtype=like.dtype)),
        jnp.arange(like.size),
        batch_size=columns_at_once,
    )
    diagonal = jnp.abs(jnp.diagonal(hessian))
    units = jax.lax.rsqrt(jnp.where(diagonal > 0, diagonal, jnp.max(jnp.abs(hessian))))
    return units[:, None] * hessian * units, units
