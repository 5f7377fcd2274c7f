"""What a model's jaxpr tells: which derivatives it has, and where its dense layers are.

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


class Outer(NamedTuple):
    """An array, flattened, as `Σ_k left[k] ⊗ right[k]`. Further leading axes count rows."""

    left: jax.Array
    right: jax.Array


def has_forward_mode(function: Callable[..., Any], *arguments: PyTree) -> bool:
    """False if `function` holds a `custom_vjp`, whose forward mode fails only at lowering."""

    def holds_custom_vjp(jaxpr: core.Jaxpr) -> bool:
        return any(eqn.primitive is primitives.custom_vjp_call_p for eqn in jaxpr.eqns) or any(
            map(holds_custom_vjp, core.subjaxprs(jaxpr))
        )

    return not holds_custom_vjp(jax.make_jaxpr(function)(*arguments).jaxpr)


def has_reverse_mode(function: Callable[[PyTree], jax.Array], params: PyTree) -> bool:
    """False if the derivative passes through a `while_loop`.

    Only an attempt can tell: a loop is harmless under a custom rule or away from the weights.
    """
    try:
        jax.eval_shape(jax.grad(lambda params: jnp.sum(function(params))), params)
    except ValueError as error:
        if "while_loop" not in str(error):
            raise
        return False
    return True


def with_outer_products(
    function: Callable[..., Sequence[jax.Array]], *arguments: PyTree
) -> list[jax.Array | Outer | None]:
    """The outputs of `function`: as an `Outer` where possible, and as None where always zero."""
    traced = jax.make_jaxpr(function)(*arguments)
    inputs = [_Node(leaf) for leaf in jax.tree.leaves(arguments)]
    return [
        None if _is_zero(node) else _as_outer(node) or node.value
        for node in _replay(traced.jaxpr, traced.consts, inputs)
    ]


class _Node(NamedTuple):
    """A value, and how it was made."""

    value: Any
    eqn: core.JaxprEqn | None = None
    inputs: Sequence["_Node"] = ()
    is_literal: bool = False


def _replay(jaxpr: core.Jaxpr, consts: Sequence[Any], inputs: Sequence[_Node]) -> list[_Node]:
    """Evaluates `jaxpr`, opening the bodies of `jit` and `checkpoint` and nothing else."""
    nodes = dict(zip(jaxpr.constvars, map(_Node, consts), strict=True))
    nodes.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> _Node:
        return _Node(atom.val, is_literal=True) if isinstance(atom, core.Literal) else nodes[atom]

    for eqn in jaxpr.eqns:
        operands = [read(atom) for atom in eqn.invars]
        if eqn.primitive is primitives.jit_p:
            outputs = _replay(eqn.params["jaxpr"].jaxpr, eqn.params["jaxpr"].consts, operands)
        elif eqn.primitive is primitives.remat_p:
            outputs = _replay(eqn.params["jaxpr"], [], operands)
        else:
            settings = eqn.primitive.get_bind_params(eqn.params)
            with eqn.ctx.manager:
                result = eqn.primitive.bind(*(node.value for node in operands), **settings)
            values = result if eqn.primitive.multiple_results else [result]
            outputs = [_Node(value, eqn, operands) for value in values]
        nodes.update(zip(eqn.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _is_zero(node: _Node) -> bool:
    if node.eqn is None:
        return node.is_literal and jnp.ndim(node.value) == 0 and float(node.value) == 0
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
