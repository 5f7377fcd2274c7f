"""`JᵀJ`, added up over chunks of examples, for problems with more residuals than weights."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext.checks import PyTree
from optax_ext.curvature.panels import Products, assemble, panel_products
from optax_ext.curvature.rows import Mode, jacobian_blocks
from optax_ext.objectives.term import Term
from optax_ext.vectors import working_dtype

# A chunk has enough rows for fast products, and few enough entries to stay in the cache.
_CHUNK_ROWS = 1024
_CHUNK_ENTRIES = 2**19


def column_order(params: PyTree) -> np.ndarray:
    """For each column of `normal_matrix`, the place of its weight in the flat vector."""
    sizes = [leaf.size for leaf in jax.tree.leaves(params)]
    places = np.split(np.arange(sum(sizes), dtype=np.int32), np.cumsum(sizes)[:-1])
    return np.concatenate([places[leaf] for leaf in _largest_first(sizes)])


def normal_matrix(term: Term, mode: Mode, params: PyTree) -> jax.Array:
    """The term's `JᵀJ`, in `column_order`. Only its upper triangle may be read."""
    sizes = [leaf.size for leaf in jax.tree.leaves(params)]
    width, dtype = term.width(params), working_dtype(params)
    rows = max(_CHUNK_ROWS, _CHUNK_ENTRIES // sum(sizes))
    chunks = min(term.count, math.ceil(term.count * width / rows))
    length = math.ceil(term.count / chunks)

    @jax.jit
    def products(chunk: jax.Array) -> Products:
        # The last chunk is moved back to fit, and its repeated examples count for nothing.
        start = jnp.minimum(chunk * length, term.count - length)
        examples = jax.tree.map(
            lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, length), term.examples
        )
        is_new = start + jnp.arange(length) >= chunk * length
        factors = jnp.where(is_new, term.scale(width, dtype), 0)
        blocks = [
            jnp.zeros((length * width, size), dtype) if block is None else block
            for block, size in zip(
                jacobian_blocks(term, mode, params, examples, factors), sizes, strict=True
            )
        ]
        return panel_products([blocks[leaf] for leaf in _largest_first(sizes)], sum(sizes))

    def add(total: Products, chunk: jax.Array) -> tuple[Products, None]:
        return jax.tree.map(jnp.add, total, products(chunk)), None

    zeros = jax.tree.map(jnp.zeros_like, products.eval_shape(jnp.int32(0)))
    total, _ = jax.lax.scan(add, zeros, jnp.arange(chunks, dtype=jnp.int32))
    return assemble(total)


def _largest_first(sizes: list[int]) -> np.ndarray:
    # The small leaves end up side by side, and make one panel in place of many thin ones.
    return np.argsort(np.negative(sizes), kind="stable")
