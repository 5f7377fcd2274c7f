"""Derivatives in whichever mode the function has.

A `custom_vjp` has no forward mode, and a `while_loop` has no reverse mode.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import primitives

from optax_ext.checks import PyTree
from optax_ext.curvature.differences import difference
from optax_ext.jaxprs import equations, has_forward_mode, has_opaque_rules, has_reverse_mode
from optax_ext.vectors import flatten, resolution, unflatten

Product = Callable[[jax.Array], jax.Array]

_ROUNDS, _PROBES = 6, 4


def value_and_grad(
    function: Callable[[PyTree], jax.Array], params: PyTree
) -> tuple[jax.Array, PyTree]:
    if has_reverse_mode(function, params):
        return jax.value_and_grad(function)(params)
    grad, value = jax.jacfwd(lambda p: (function(p),) * 2, has_aux=True)(params)
    return value, jax.tree.map(lambda g, p: jnp.asarray(g, p.dtype), grad, params)


def jvp(
    function: Callable[[PyTree], jax.Array], point: PyTree, tangent: PyTree
) -> tuple[jax.Array, jax.Array]:
    """`jax.jvp`, or without a forward mode the transpose of the reverse mode.

    That fails if a rule is not linear code, but a solver loop, a callback or a clip.
    """
    if has_forward_mode(function, point):
        return jax.jvp(function, (point,), (tangent,))
    value, pull_back = jax.vjp(function, point)
    return value, jax.linear_transpose(pull_back, value)((tangent,))[0]


def attempted[Result](derivative: Callable[..., Result], *arguments: Any) -> Result | None:
    """None if JAX lacks a rule. Only an attempt can tell, and each primitive has its own error."""
    try:
        return derivative(*arguments)
    except Exception:
        return None


def hessian_product(function: Callable[[PyTree], jax.Array], params: PyTree) -> Product:
    """Multiplies flat vectors by the Hessian of `function` at `params`."""

    @jax.jit  # Traced once for all its uses.
    def gradient(params: PyTree) -> jax.Array:
        return flatten(value_and_grad(function, params)[1])

    by_differences = functools.partial(
        difference, lambda w: gradient(unflatten(w, params)), flatten(params), resolution(params)
    )
    program = jax.make_jaxpr(function)(params).jaxpr
    exact = None if has_opaque_rules(program) else attempted(_exact_product, gradient, params)
    if exact is None:
        return by_differences
    # A power of zero can have a finite slope, but its second derivative comes out as 0 · ∞.
    if any(eqn.primitive is primitives.pow_p for eqn in equations(program)):
        return lambda vector: by_differences(vector, exact(vector))
    return exact


def _exact_product(gradient: Callable[[PyTree], jax.Array], params: PyTree) -> Product:
    slope: Any
    if has_forward_mode(gradient, params):
        _, slope = jax.linearize(gradient, params)
    else:
        slope = jax.jit(lambda tangent: jvp(gradient, params, tangent)[1])
        slope.eval_shape(params)  # If it fails, it must do so now.
    return lambda vector: slope(unflatten(vector, params))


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


def estimated_units(product: Product, like: jax.Array) -> jax.Array:
    """Units in which the Hessian's rows have about length one, or infinity for a row of zeros.

    Each round halves the logarithms of their errors (Bradley and Murray 2011).
    """

    def improved(units: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        noise = jax.random.uniform(key, (_PROBES, like.size), like.dtype, -2, 2)
        lengths = units * jnp.mean(jnp.abs(jax.lax.map(product, units * noise)), axis=0)
        return jnp.where(lengths > 0, units * jax.lax.rsqrt(lengths), units), lengths == 0

    keys = jax.random.split(jax.random.key(0), _ROUNDS)
    units, are_zero = jax.lax.scan(improved, jnp.ones_like(like), keys)
    return jnp.where(are_zero.all(axis=0), jnp.inf, units)
