"""Going through the examples of a batch: fast, in bounded memory, and where each is held."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from optax_ext.checks import PyTree, Scalar
from optax_ext.jaxprs import bind, equations, interpret, jit_body
from optax_ext.sharding import count_devices, on_each_device, replicated, spread, traced_type
from optax_ext.sizes import sizes

_MIN_EXAMPLES = 256  # For a narrow layer to gain from its own layout.
# Their rules for `vmap` move the examples to the front, unless all operands have one shape.
_BROADCASTING = {
    getattr(primitives, f"{name}_p") for name in ("add", "sub", "mul", "div", "max", "min")
}
# These hold code of the user's, whose rules may take the examples to be on the first axis.
_OPAQUE = {
    "custom_vjp_call",
    "custom_vmap_call",
    "custom_linear_solve",
    "pure_callback",
    "ffi_call",
}

Add = Callable[[jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Term:
    """Adds `weight` times the mean of its squared residuals to the loss.

    A function without data counts as one example, with `examples=None`.
    """

    example_residuals: Callable[[PyTree, PyTree], jax.Array]
    examples: PyTree
    count: int
    weight: Scalar

    def residuals(self, params: PyTree) -> jax.Array:
        """The unweighted residuals, with one row per example."""
        of_example = functools.partial(self.example_residuals, params)
        return map_examples(of_example, self.examples, self.count)

    def mean_square(self, params: PyTree) -> jax.Array:
        return jnp.mean(jnp.square(self.residuals(params)))

    def scale(self, width: int, dtype: Any) -> jax.Array:
        """The factor that makes the term a plain sum of squares, at `width` per example."""
        return jnp.sqrt(jnp.asarray(self.weight / float(self.count * width), dtype))

    @property
    def first_example(self) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[0], self.examples)

    def width(self, params: PyTree) -> int:
        """The number of residuals per example."""
        return jax.eval_shape(self.example_residuals, params, example_type(self.examples)).size


def example_type(batch: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: traced_type(leaf, np.shape(leaf)[1:]), batch)


def count_examples(batch: PyTree, name: str = "batch") -> int:
    """The length of the leading axis, which all leaves must share."""
    lengths = {}
    for path, leaf in jax.tree.leaves_with_path(batch):
        label = name + jax.tree_util.keystr(path)
        if np.ndim(leaf) == 0:
            raise ValueError(
                f"`{label}` has no leading axis of examples. Make it an array with one row per "
                "example, as `np.array` does from a list, or pass it in `context` if it is the "
                "same for all."
            )
        lengths[label] = np.shape(leaf)[0]

    if len(set(lengths.values())) > 1:
        found = ", ".join(f"`{label}` has {length}" for label, length in lengths.items())
        raise ValueError(
            f"Every leaf of `{name}` needs one row per example, but {found}. Give them the same "
            "length, or use a dict of terms for sets of different sizes."
        )
    if not any(lengths.values()):
        raise ValueError(f"`{name}` is empty. Pass at least one example.")
    return max(lengths.values())


def map_examples(function: Callable[[PyTree], PyTree], examples: PyTree, count: int) -> PyTree:
    """The results for each example, stacked.

    A large batch goes through in chunks, which are recomputed on the way back, so that no
    derivative holds the activations of all examples.
    """
    devices, at_once = count_devices(examples), sizes().examples_at_once
    if count > at_once * devices:
        share = math.ceil(count / devices)
        even_length = share // math.ceil(share / at_once)
        return map_in_chunks(jax.checkpoint(function), examples, count, even_length)
    if devices == 1:
        return _map_narrow(function, examples, count)
    return spread(jax.vmap(function)(spread(examples)))


def map_in_chunks(
    function: Callable[[PyTree], PyTree], examples: PyTree, count: int, chunk_length: int
) -> PyTree:
    """The results for each example, with no more than `chunk_length` at once on a device."""

    def of_share(share: PyTree, _places: jax.Array | None = None) -> PyTree:
        return jax.lax.map(function, share, batch_size=chunk_length)

    if count_devices(examples) == 1:
        return of_share(examples)
    shares = on_each_device(of_share, examples, count)
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:count], shares)


def sum_over_chunks(
    function: Callable[[PyTree, jax.Array], PyTree],
    examples: PyTree,
    count: int,
    chunk_length: int,
    stride: int,
    add: Add | None = None,
) -> PyTree:
    """Adds up `function(chunk, counts)` over chunks of every `stride`-th example.

    The function must leave out the examples for which `counts` is false. `add` replaces `+`.
    """
    if count_devices(examples) == 1:
        sample = jax.tree.map(lambda x: x[::stride], examples)
        return _sum(function, sample, math.ceil(count / stride), chunk_length, add)

    def of_marked(chunk: PyTree, counts: jax.Array) -> PyTree:
        examples, is_wanted = chunk
        return function(examples, counts & is_wanted)

    def of_share(share: PyTree, places: jax.Array) -> PyTree:
        # The sample is the one that a single device takes, wherever the shares begin.
        picks = -places[0] % stride + jnp.arange(0, len(places), stride)
        if stride > 1:
            share = jax.tree.map(lambda x: x[picks % len(places)], share)
        is_wanted = (picks < len(places)) & (places[0] + picks < count)
        return _sum(of_marked, (share, is_wanted), len(picks), chunk_length, add)

    totals = on_each_device(of_share, examples, count)
    if add is not None:
        return jax.tree.map(functools.partial(functools.reduce, add), replicated(totals))
    return replicated(jax.tree.map(lambda x: x.sum(axis=0), totals))


def _sum(
    function: Callable[[PyTree, jax.Array], PyTree],
    examples: PyTree,
    count: int,
    chunk_length: int,
    add: Add | None,
) -> PyTree:
    chunks = math.ceil(count / chunk_length)
    length = math.ceil(count / chunks)

    @jax.jit
    def of_chunk(chunk: jax.Array) -> PyTree:
        # The last chunk is moved back to fit, and its repeated examples count for nothing.
        start = jnp.minimum(chunk * length, count - length)
        part = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, length), examples)
        return function(part, start + jnp.arange(length) >= chunk * length)

    def with_chunk(total: PyTree, chunk: jax.Array) -> tuple[PyTree, None]:
        return jax.tree.map(add or jnp.add, total, of_chunk(chunk)), None

    if chunks == 1:
        return function(examples, jnp.ones(count, bool))
    zeros = jax.tree.map(jnp.zeros_like, of_chunk.eval_shape(jnp.int32(0)))
    return jax.lax.scan(with_chunk, zeros, jnp.arange(chunks, dtype=jnp.int32))[0]


class _Value(NamedTuple):
    array: Any
    axis: int | None = None  # That of the examples, if it depends on them.


def _map_narrow(function: Callable[[PyTree], PyTree], examples: PyTree, count: int) -> PyTree:
    """`jax.vmap(function)(examples)`, but for a narrow network with the examples on the last axis.

    `vmap` puts them first. A layer of a few units then makes rows too short for a CPU's vector
    instructions, and a gradient takes up to twice as long.
    """
    if count >= _MIN_EXAMPLES:
        traced, kinds = jax.make_jaxpr(function, return_shape=True)(example_type(examples))
        if _is_narrow(traced.jaxpr):
            inputs = [jnp.moveaxis(x, 0, -1) for x in jax.tree.leaves(examples)]
            return jax.tree.map(
                lambda x: jnp.moveaxis(x, -1, 0), _on_last_axis(traced, kinds, inputs, count)
            )
    return jax.vmap(function, axis_size=count)(examples)


def map_on_last_axis(function: Callable[..., PyTree], arguments: PyTree, count: int) -> PyTree:
    """`jax.vmap` over the last axis of all arguments and results, which stays last in between."""
    types = jax.tree.map(lambda leaf: traced_type(leaf, leaf.shape[:-1]), arguments)
    traced, kinds = jax.make_jaxpr(function, return_shape=True)(*types)
    if _is_opaque(traced.jaxpr):
        return jax.vmap(function, -1, -1, axis_size=count)(*arguments)
    return _on_last_axis(traced, kinds, jax.tree.leaves(arguments), count)


def _on_last_axis(traced: core.ClosedJaxpr, kinds: PyTree, arrays: list[Any], count: int) -> PyTree:
    inputs = [_Value(x, -1) for x in arrays]
    values = interpret(traced, inputs, functools.partial(_apply, count), _Value, jit_body)
    outputs = zip(values, jax.tree.leaves(kinds), strict=True)
    return jax.tree.unflatten(
        jax.tree.structure(kinds), [_for_each(x, kind.shape, count) for x, kind in outputs]
    )


def _is_opaque(jaxpr: core.Jaxpr) -> bool:
    # A mutable array cannot be transposed.
    return any(eqn.effects or eqn.primitive.name in _OPAQUE for eqn in equations(jaxpr))


def _is_narrow(jaxpr: core.Jaxpr) -> bool:
    """Whether it has dense layers, and each gives a short vector."""
    if _is_opaque(jaxpr):
        return False
    layers = (eqn for eqn in _equations(jaxpr) if eqn.primitive is primitives.dot_general_p)
    shapes, width = list(map(_shape, layers)), sizes().narrow_width
    return bool(shapes) and all(len(s) <= 1 and math.prod(s) <= width for s in shapes)


def _shape(eqn: Any) -> tuple[int, ...]:
    return eqn.outvars[0].aval.shape


def _equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for eqn in jaxpr.eqns:
        is_call = eqn.primitive is primitives.jit_p
        yield from _equations(eqn.params["jaxpr"].jaxpr) if is_call else [eqn]


def _apply(count: int, eqn: core.JaxprEqn, operands: list[_Value]) -> list[_Value]:
    if all(operand.axis is None for operand in operands):
        return list(map(_Value, bind(eqn, [operand.array for operand in operands])))
    changed = {}
    if eqn.primitive in _BROADCASTING:
        operands = [_Value(_for_each(x, _shape(eqn), count), -1) for x in operands]
    elif eqn.primitive is primitives.dot_general_p and operands[1].axis is None:
        # The second operand's axes come last. A vector is the same in either order.
        changed["dimension_numbers"] = tuple(x[::-1] for x in eqn.params["dimension_numbers"])
        operands = operands[::-1]
    arrays, axes = zip(*operands, strict=True)
    batched = jax.vmap(lambda *arrays: bind(eqn, arrays, **changed), axes, -1)
    return [_Value(x, -1) for x in batched(*arrays)]


def _for_each(value: _Value, shape: tuple[int, ...], count: int) -> jax.Array:
    array = jnp.expand_dims(value.array, -1) if value.axis is None else value.array
    return jnp.broadcast_to(array, (*shape, count))
