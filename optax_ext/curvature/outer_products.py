"""Finds a model's dense layers.

For one example, the gradient of a dense kernel is an outer product of two short vectors. Finding
it in the traced gradient works for any model library, and a miss costs time but never accuracy.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import primitives

from optax_ext.checks import PyTree
from optax_ext.jaxprs import bind, interpret, jit_body


class Outer(NamedTuple):
    """An array, flattened, as `Σ_k left[k] ⊗ right[k]`. Further leading axes count rows."""

    left: jax.Array
    right: jax.Array


def with_outer_products(
    function: Callable[..., Sequence[jax.Array]], *arguments: PyTree
) -> list[jax.Array | Outer | None]:
    """The outputs of `function`: as an `Outer` where possible, and as None where always zero."""
    traced = jax.make_jaxpr(function)(*arguments)
    inputs = [_Node(leaf) for leaf in jax.tree.leaves(arguments)]
    nodes = interpret(traced, inputs, _recorded, _constant, _body)
    return [None if _is_zero(node) else _as_outer(node) or node.value for node in nodes]


class _Node(NamedTuple):
    """A value, and how it was made."""

    value: Any
    eqn: core.JaxprEqn | None = None
    inputs: Sequence["_Node"] = ()
    is_zero: bool = False


def _recorded(eqn: core.JaxprEqn, operands: list[_Node]) -> list[_Node]:
    return [_Node(value, eqn, operands) for value in bind(eqn, [x.value for x in operands])]


def _constant(value: Any) -> _Node:
    is_number = not isinstance(value, jax.Array) and jnp.ndim(value) == 0
    return _Node(value, is_zero=is_number and bool(value == 0))


def _body(eqn: core.JaxprEqn) -> core.ClosedJaxpr | None:
    is_checkpoint = eqn.primitive is primitives.remat_p
    return core.ClosedJaxpr(eqn.params["jaxpr"], ()) if is_checkpoint else jit_body(eqn)


def _is_zero(node: _Node) -> bool:
    if node.eqn is None:
        return node.is_zero
    keeps_zero = (primitives.broadcast_in_dim_p, primitives.mul_p)
    return node.eqn.primitive in keeps_zero and any(map(_is_zero, node.inputs))


def _as_outer(node: _Node) -> Outer | None:
    """Walks back from `node` to the products that it is a sum of."""
    if node.eqn is None or node.eqn.primitive not in _RULES or jnp.iscomplexobj(node.value):
        return None
    return _RULES[node.eqn.primitive](*node.inputs, **node.eqn.params)


def _product(first: _Node, second: _Node, *, dimension_numbers: Any, **_: Any) -> Outer | None:
    (first_axes, second_axes), (batch_axes, _second_batch_axes) = dimension_numbers
    if batch_axes:
        return None

    def summed_axes_first(array: jax.Array, axes: Sequence[int]) -> jax.Array:
        moved = jnp.moveaxis(array, axes, range(len(axes)))
        return moved.reshape(
            math.prod(moved.shape[: len(axes)]), math.prod(moved.shape[len(axes) :])
        )

    return Outer(
        summed_axes_first(first.value, first_axes), summed_axes_first(second.value, second_axes)
    )


def _sum(first: _Node, second: _Node, **_: Any) -> Outer | None:
    one, other = _as_outer(first), _as_outer(second)
    if (
        one is None
        or other is None
        or any(a.shape[1] != b.shape[1] for a, b in zip(one, other, strict=True))
    ):
        return None
    return Outer(*(jnp.concatenate(pair) for pair in zip(one, other, strict=True)))


def _transposed(operand: _Node, *, permutation: Sequence[int], **_: Any) -> Outer | None:
    """Only a permutation that swaps the two factors' axes as wholes is an `Outer` again."""
    outer, cut = _as_outer(operand), permutation[0]
    swaps = list(permutation) == [*range(cut, len(permutation)), *range(cut)]
    if outer is None or not swaps or math.prod(operand.value.shape[:cut]) != outer.left.shape[1]:
        return None
    return Outer(outer.right, outer.left)


def _multiple(first: _Node, second: _Node, **_: Any) -> Outer | None:
    array, factor = (second, first) if jnp.ndim(first.value) == 0 else (first, second)
    if jnp.ndim(factor.value) != 0 or (outer := _as_outer(array)) is None:
        return None
    return Outer(outer.left * factor.value, outer.right)


def _quotient(numerator: _Node, denominator: _Node, **_: Any) -> Outer | None:
    if jnp.ndim(denominator.value) != 0:
        return None
    return _multiple(numerator, _Node(1 / denominator.value))


def _same_entries(operand: _Node, *, dimensions: Any = None, **_: Any) -> Outer | None:
    return _as_outer(operand) if dimensions is None else None


_RULES: dict[core.Primitive, Callable[..., Outer | None]] = {
    primitives.dot_general_p: _product,
    primitives.add_jaxvals_p: _sum,
    primitives.transpose_p: _transposed,
    primitives.mul_p: _multiple,
    primitives.div_p: _quotient,
    primitives.reshape_p: _same_entries,
    primitives.convert_element_type_p: _same_entries,
}
