"""`JJᵀ`, for problems with more weights than residuals.

A dense layer with rows `a ⊗ d` adds `(A Aᵀ) ∘ (D Dᵀ)`, so its cost follows its width and not its
number of weights, and its part of `J` is never formed.
"""

import collections
import itertools
from collections.abc import Hashable
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext.curvature.jacobian import Block, columns
from optax_ext.curvature.outer_products import Outer
from optax_ext.sharding import count_devices, replicated, spread
from optax_ext.sizes import sizes

_STRIPS = 3
_FEW_TERMS, _FEW_LAYERS = 6, 8
_SMALL_LEAF = 64  # Columns that may be filled with zeros for a term that does not use them.


def gram_matrix(terms: list[list[Block]], rows: list[int], dtype: np.dtype) -> jax.Array:
    """`JJᵀ` from the blocks and row counts of all terms. Only its upper triangle may be read."""
    if len(terms) <= _FEW_TERMS or count_devices(terms) > 1:
        return _gram_of_pairs(terms, rows, dtype)
    # Each pair of terms would be compiled by itself, so terms of one kind are joined.
    kinds = collections.defaultdict(list)
    for index, blocks in enumerate(terms):
        kinds[tuple(None if _is_small(x) else _layout(x) for x in blocks)].append(index)
    groups = [([terms[i] for i in kind], [rows[i] for i in kind]) for kind in kinds.values()]
    joined = [_joined(*group) for group in groups]
    matrix = _gram_of_pairs(joined, [sum(heights) for _, heights in groups], dtype)
    places = np.split(np.arange(sum(rows)), np.cumsum(rows)[:-1])
    back = np.argsort(np.concatenate([places[index] for kind in kinds.values() for index in kind]))
    if np.all(np.diff(back) > 0):
        return matrix
    return (jnp.triu(matrix) + jnp.triu(matrix, 1).T)[back][:, back]


def _joined(terms: list[list[Block]], rows: list[int]) -> list[Block]:
    """The blocks of several terms of one kind, as those of one term."""

    def of_leaf(*blocks: Block) -> Block:
        like = next((block for block in blocks if block is not None), None)

        def filled(block: Block, height: int) -> Block:
            if block is not None:
                return block
            return jax.tree.map(lambda x: jnp.zeros((height, *x.shape[1:]), x.dtype), like)

        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *map(filled, blocks, rows))

    return list(map(of_leaf, *terms))


def _layout(block: Block) -> Hashable:
    """Equal for blocks whose rows can be stacked."""
    return jax.tree.map(lambda array: array.shape[1:], block)


def _is_small(block: Block) -> bool:
    return block is None or (not isinstance(block, Outer) and block.shape[1] <= _SMALL_LEAF)


def _gram_of_pairs(terms: list[list[Block]], rows: list[int], dtype: np.dtype) -> jax.Array:
    strips = [strip for term in zip(terms, rows, strict=True) for strip in _strips(*term)]

    def part(i: int, j: int) -> jax.Array:
        (first, height), (second, width) = strips[i], strips[j]
        zeros = jnp.zeros((height, width), dtype)
        return zeros if j < i else replicated(sum(_products(first, second), zeros))

    return jnp.block([[part(i, j) for j in range(len(strips))] for i in range(len(strips))])


def _strips(blocks: list[Block], rows: int) -> list[tuple[list[Block], int]]:
    """Groups of rows with their counts. XLA has no symmetric product, but each pair needs one."""
    if rows < _STRIPS * sizes().strip_rows or count_devices(blocks) > 1:
        return [(blocks, rows)]
    edges = itertools.pairwise(rows * strip // _STRIPS for strip in range(_STRIPS + 1))
    return [
        (jax.tree.map(itemgetter(slice(start, end)), blocks), end - start) for start, end in edges
    ]


def is_cheaper_factored(first: Block, second: Block) -> bool:
    """A layer that is used K times needs K² pairs of products, which can outweigh forming `J`."""
    if not (isinstance(first, Outer) and isinstance(second, Outer)):
        return False
    (_, uses, m), (_, _, n) = first.left.shape, first.right.shape
    _, other_uses, other_m = second.left.shape
    return m == other_m and uses * other_uses * (m + n) < m * n


def _products(first: list[Block], second: list[Block]) -> list[jax.Array]:
    layers, plain = collections.defaultdict(list), []
    for one, other in zip(first, second, strict=True):
        if is_cheaper_factored(one, other):
            layers[_layout(one), _layout(other)].append((one, other))
        elif one is not None and other is not None:
            plain.append((columns(one), columns(other)))
    factored = [product for pairs in layers.values() for product in _of_like_layers(pairs)]
    if not plain:
        return factored
    one, other = (jnp.concatenate(side, axis=1) for side in zip(*plain, strict=True))
    if one.shape[1] > len(one):
        # Devices trade their rows for a share of the columns, so that none holds all of `J`.
        one = spread(spread(one), axis=1)
        other = one if first is second else spread(spread(other), axis=1)
    return [*factored, one @ other.T]


def _of_like_layers(pairs: list[tuple[Block, Block]]) -> list[jax.Array]:
    """Many go through a loop. XLA would hold all their products at once, for one huge sum."""
    if len(pairs) <= _FEW_LAYERS:
        return list(itertools.starmap(_factored_product, pairs))
    ones, others = jax.tree.map(lambda *arrays: jnp.stack(arrays), *pairs)
    is_symmetric = pairs[0][0] is pairs[0][1]

    def add(total: jax.Array, pair: tuple[Outer, Outer]) -> tuple[jax.Array, None]:
        return total + _factored_product(pair[0], pair[0 if is_symmetric else 1]), None

    zeros = jnp.zeros((ones.left.shape[1], others.left.shape[1]), ones.left.dtype)
    return [jax.lax.scan(add, zeros, (ones, others))[0]]


def _factored_product(one: Any, other: Any) -> jax.Array:
    def of_uses(k: Any, j: Any) -> jax.Array:
        return (one.left[:, k] @ other.left[:, j].T) * (one.right[:, k] @ other.right[:, j].T)

    uses, other_uses = one.left.shape[1], other.left.shape[1]
    if uses == other_uses == 1:
        return of_uses(0, 0)

    # Of a block with itself, pair (k, j) is the transpose of pair (j, k).
    is_symmetric = one is other
    shares = np.ones((uses, other_uses), one.left.dtype)
    if is_symmetric:
        shares = np.triu(shares) - np.eye(uses, dtype=shares.dtype) / 2
    total, _ = jax.lax.scan(
        lambda total, pair: (total + pair[0] * of_uses(*pair[1]), None),
        jnp.zeros((len(one.left), len(other.left)), one.left.dtype),
        (shares[shares > 0], np.nonzero(shares)),
    )
    return total + total.T if is_symmetric else total
