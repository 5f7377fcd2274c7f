"""Going through the examples of a batch in bounded memory, each on the device that holds it."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from optax_ext.checks import PyTree
from optax_ext.objectives.narrow import map_narrow
from optax_ext.sharding import count_devices, on_each_device, replicated, spread

# Larger batches go through the model in chunks of this size, and are recomputed on the way back,
# so that no derivative holds the activations of all examples.
_EXAMPLES_AT_ONCE = 32_768


def map_examples(function: Callable[[PyTree], PyTree], examples: PyTree, count: int) -> PyTree:
    """The results for each example, stacked."""
    devices = count_devices(examples)
    if count > _EXAMPLES_AT_ONCE * devices:
        return map_in_chunks(jax.checkpoint(function), examples, count, _EXAMPLES_AT_ONCE)
    if devices == 1:
        return map_narrow(function, examples, count)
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
) -> PyTree:
    """Adds up `function(chunk, counts)` over chunks of every `stride`-th example.

    The function must leave out the examples for which `counts` is false.
    """
    if count_devices(examples) == 1:
        sample = jax.tree.map(lambda x: x[::stride], examples)
        return _sum(function, sample, math.ceil(count / stride), chunk_length)

    def of_marked(chunk: PyTree, counts: jax.Array) -> PyTree:
        examples, is_wanted = chunk
        return function(examples, counts & is_wanted)

    def of_share(share: PyTree, places: jax.Array) -> PyTree:
        # The sample is the one that a single device takes, wherever the shares begin.
        picks = -places[0] % stride + jnp.arange(0, len(places), stride)
        if stride > 1:
            share = jax.tree.map(lambda x: x[picks % len(places)], share)
        is_wanted = (picks < len(places)) & (places[0] + picks < count)
        return _sum(of_marked, (share, is_wanted), len(picks), chunk_length)

    totals = on_each_device(of_share, examples, count)
    return replicated(jax.tree.map(lambda x: x.sum(axis=0), totals))


def _sum(
    function: Callable[[PyTree, jax.Array], PyTree], examples: PyTree, count: int, chunk_length: int
) -> PyTree:
    chunks = math.ceil(count / chunk_length)
    length = math.ceil(count / chunks)

    @jax.jit
    def of_chunk(chunk: jax.Array) -> PyTree:
        # The last chunk is moved back to fit, and its repeated examples count for nothing.
        start = jnp.minimum(chunk * length, count - length)
        part = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, length), examples)
        return function(part, start + jnp.arange(length) >= chunk * length)

    def add(total: PyTree, chunk: jax.Array) -> tuple[PyTree, None]:
        return jax.tree.map(jnp.add, total, of_chunk(chunk)), None

    zeros = jax.tree.map(jnp.zeros_like, of_chunk.eval_shape(jnp.int32(0)))
    return jax.lax.scan(add, zeros, jnp.arange(chunks, dtype=jnp.int32))[0]
