"""Two ways to decide which kernels XLA makes. Neither changes a result."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from optax_ext.checks import PyTree
from optax_ext.jaxprs import bind, interpret, jit_body


def stored(arrays: PyTree) -> PyTree:
    """The same arrays, written to memory, where no kernel on a CPU can look into their making.

    XLA fuses across an optimization barrier, but not across a branch.
    """

    def through_branch(arrays: PyTree) -> PyTree:
        always = jax.lax.optimization_barrier(jnp.ones((), bool))
        return jax.lax.cond(always, lambda x: x, lambda x: jax.tree.map(jnp.zeros_like, x), arrays)

    return jax.lax.platform_dependent(arrays, cpu=through_branch, default=lambda x: x)


def kernel(plain: Callable[..., Any], on_cpu: Callable[..., Any], values: list[Any]) -> list[Any]:
    """`plain(*values)`, which a CPU computes as `on_cpu(*values)`.

    Under `vmap` or a derivative it stays plain.
    """
    return list(_kernel_p.bind(*values, body=jax.make_jaxpr(plain)(*values), on_cpu=on_cpu))


def _plain(*values: Any, body: core.ClosedJaxpr, on_cpu: Any = None) -> list[Any]:
    return jax.core.eval_jaxpr(body.jaxpr, body.consts, *values)


def _batched(values: Any, axes: Any, *, body: core.ClosedJaxpr, on_cpu: Any) -> tuple[Any, Any]:
    """One operation at a time, so that what the members share, such as a counter, stays shared."""

    def apply(eqn: core.JaxprEqn, operands: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        arrays, axes = [x for x, _ in operands], tuple(axis for _, axis in operands)
        if all(axis is None for axis in axes):
            return [(x, None) for x in bind(eqn, arrays)]
        return [(x, 0) for x in jax.vmap(lambda *x: bind(eqn, x), axes)(*arrays)]

    inputs = list(zip(values, axes, strict=True))
    results = interpret(body, inputs, apply, lambda x: (x, None), jit_body)
    return [x for x, _ in results], [axis for _, axis in results]


def _differentiated(values: Any, tangents: Any, **settings: Any) -> tuple[Any, Any]:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_plain, **settings), tuple(values), tangents)


def _transposed(cotangents: Any, *values: Any, **settings: Any) -> list[Any]:
    unknown = {i: x.aval for i, x in enumerate(values) if ad.is_undefined_primal(x)}

    def linear(parts: dict[int, Any]) -> list[Any]:
        return _plain(*(parts.get(i, x) for i, x in enumerate(values)), **settings)

    (parts,) = jax.linear_transpose(linear, unknown)(list(map(ad.instantiate_zeros, cotangents)))
    return [parts.get(i) for i in range(len(values))]


_kernel_p = core.Primitive("kernel")
_kernel_p.multiple_results = True
_kernel_p.def_impl(_plain)
_kernel_p.def_abstract_eval(lambda *_, body, on_cpu: body.out_avals)
batching.primitive_batchers[_kernel_p] = _batched
ad.primitive_jvps[_kernel_p] = _differentiated
ad.primitive_transposes[_kernel_p] = _transposed
mlir.register_lowering(_kernel_p, mlir.lower_fun(_plain))
mlir.register_lowering(
    _kernel_p, mlir.lower_fun(lambda *values, body, on_cpu: on_cpu(*values)), platform="cpu"
)
