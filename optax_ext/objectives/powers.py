"""Roots of zero, as in `(t / τ)^β` at `t = 0`, whose derivatives JAX gives as 0 · ∞."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import primitives

from optax_ext.checks import PyTree
from optax_ext.compiling import Traced, traced
from optax_ext.jaxprs import bind, equations, interpret, jit_body

_ROOTS = (primitives.pow_p, primitives.sqrt_p)


def traced_with_flat_roots(function: Callable[..., PyTree], *calls: tuple[PyTree, ...]) -> Traced:
    """`traced`, but a root of exactly zero has no slope in place of an infinite one."""
    plain = traced(function, *calls)
    programs = (trace.program.jaxpr for trace in plain.traces)
    if plain is function or not any(e.primitive in _ROOTS for p in programs for e in equations(p)):
        return plain
    return traced(jax.tree_util.Partial(_with_flat_roots, plain), *calls)


def _with_flat_roots(function: Traced, *arguments: PyTree) -> PyTree:
    program, results = jax.make_jaxpr(Traced.__call__, return_shape=True)(function, *arguments)
    leaves = interpret(
        program, jax.tree.leaves((function, arguments)), _applied, lambda x: x, jit_body
    )
    return jax.tree.unflatten(jax.tree.structure(results), leaves)


def _applied(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    if eqn.primitive not in _ROOTS or jnp.iscomplexobj(operands[0]):
        return bind(eqn, operands)
    base, exponent, *_ = *operands, 0.5
    is_zero = (base == 0) & (exponent > 0) & (exponent < 1)
    (root,) = bind(eqn, [jnp.where(is_zero, jnp.ones_like(base), base), *operands[1:]])
    return [jnp.where(is_zero, jnp.zeros_like(root), root)]
