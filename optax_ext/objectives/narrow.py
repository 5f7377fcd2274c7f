"""`vmap` for narrow networks, with the examples along the last axis of every array.

`vmap` puts them first. A layer of a few units then makes rows too short for a CPU's vector
instructions, and a gradient takes up to twice as long.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import primitives

from optax_ext.checks import PyTree

_MAX_WIDTH = 31
_MIN_EXAMPLES = 256

# Their rules for `vmap` move the examples to the front, unless all operands have one shape.
_BROADCASTING = {
    getattr(primitives, f"{name}_p") for name in ("add", "sub", "mul", "div", "max", "min")
}


class _Value(NamedTuple):
    array: Any
    axis: int | None  # That of the examples, if it depends on them.


def map_narrow(function: Callable[[PyTree], PyTree], examples: PyTree, count: int) -> PyTree:
    """`jax.vmap(function)(examples)`, by the faster way."""
    if count >= _MIN_EXAMPLES:
        first = jax.tree.map(lambda leaf: leaf[0], examples)
        traced, kinds = jax.make_jaxpr(function, return_shape=True)(first)
        if _is_narrow(traced.jaxpr):
            inputs = [_Value(jnp.moveaxis(x, 0, -1), -1) for x in jax.tree.leaves(examples)]
            outputs = zip(_evaluate(traced, inputs, count), jax.tree.leaves(kinds), strict=True)
            results = [jnp.moveaxis(_for_each(x, kind.shape, count), -1, 0) for x, kind in outputs]
            return jax.tree.unflatten(jax.tree.structure(kinds), results)
    return jax.vmap(function, axis_size=count)(examples)


def _is_narrow(jaxpr: core.Jaxpr) -> bool:
    """Whether it has dense layers, and each gives a short vector."""
    if any(eqn.effects for eqn in _equations(jaxpr)):  # A mutable array cannot be transposed.
        return False
    layers = (eqn for eqn in _equations(jaxpr) if eqn.primitive is primitives.dot_general_p)
    shapes = list(map(_shape, layers))
    return bool(shapes) and all(len(s) <= 1 and math.prod(s) <= _MAX_WIDTH for s in shapes)


def _shape(eqn: Any) -> tuple[int, ...]:
    return eqn.outvars[0].aval.shape


def _equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for eqn in jaxpr.eqns:
        is_call = eqn.primitive is primitives.jit_p
        yield from _equations(eqn.params["jaxpr"].jaxpr) if is_call else [eqn]


def _evaluate(traced: Any, inputs: Sequence[_Value], count: int) -> list[_Value]:
    jaxpr = traced.jaxpr
    values = {var: _Value(x, None) for var, x in zip(jaxpr.constvars, traced.consts, strict=True)}
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> _Value:
        return _Value(atom.val, None) if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        if eqn.primitive is primitives.jit_p:
            outputs = _evaluate(eqn.params["jaxpr"], operands, count)
        else:
            outputs = _apply(eqn, operands, count)
        values.update(zip(eqn.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(eqn: core.JaxprEqn, operands: list[_Value], count: int) -> list[_Value]:
    settings = eqn.primitive.get_bind_params(eqn.params)

    def bind(*arrays: Any) -> list[Any]:
        with eqn.ctx.manager:
            result = eqn.primitive.bind(*arrays, **settings)
        return result if eqn.primitive.multiple_results else [result]

    if all(operand.axis is None for operand in operands):
        return [_Value(x, None) for x in bind(*(operand.array for operand in operands))]
    if eqn.primitive in _BROADCASTING:
        operands = [_Value(_for_each(x, _shape(eqn), count), -1) for x in operands]
    elif eqn.primitive is primitives.dot_general_p and operands[1].axis is None:
        # The second operand's axes come last. A vector is the same in either order.
        swapped = tuple(pair[::-1] for pair in settings["dimension_numbers"])
        operands, settings = operands[::-1], settings | {"dimension_numbers": swapped}
    arrays, axes = zip(*operands, strict=True)
    return [_Value(x, -1) for x in jax.vmap(bind, axes, -1)(*arrays)]


def _for_each(value: _Value, shape: tuple[int, ...], count: int) -> jax.Array:
    array = jnp.expand_dims(value.array, -1) if value.axis is None else value.array
    return jnp.broadcast_to(array, (*shape, count))
