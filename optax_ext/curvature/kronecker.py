"""An estimate of `JᵀJ` that is cheap to invert (George et al. 2018, Vyas et al. 2024).

Each leaf is taken as a matrix, and rotated on both sides to the principal axes of its gradients. In
those axes `JᵀJ` is taken to be diagonal.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext.checks import PyTree
from optax_ext.curvature.jacobian import (
    Block,
    Linearization,
    Mode,
    columns,
    jacobian_blocks,
    sum_over_rows,
)
from optax_ext.curvature.outer_products import Outer
from optax_ext.objectives.examples import Term
from optax_ext.sizes import sizes
from optax_ext.vectors import flatten, random_signs, split

_SAMPLE_ROWS = 8192  # Enough to find the axes.
# An example with more residuals than this stands in with that many random sums of them.
_ROWS_PER_EXAMPLE = 32

# The axes for the rows and for the columns of a leaf. None leaves a side as it is.
type Axes = tuple[jax.Array | None, jax.Array | None]


class Estimate(NamedTuple):
    shapes: list[tuple[int, int]]
    axes: list[Axes]
    diagonal: jax.Array

    def solve(self, shift: jax.Array, vector: jax.Array) -> jax.Array:
        return self.outward(self.inward(vector) / (self.diagonal + shift))

    def inward(self, vector: jax.Array) -> jax.Array:
        """The vector's coordinates along the axes."""
        return self._rotated(self.axes, vector)

    def outward(self, coordinates: jax.Array) -> jax.Array:
        return self._rotated(jax.tree.map(jnp.transpose, self.axes), coordinates)

    def _rotated(self, axes: list[Axes], vector: jax.Array) -> jax.Array:
        parts = split(vector, [math.prod(shape) for shape in self.shapes])
        leaves = zip(axes, parts, self.shapes, strict=True)
        return flatten([rotated(pair, part.reshape(shape)) for pair, part, shape in leaves])


def identity_estimate(params: PyTree, max_side: int) -> Estimate:
    """The identity, for a state that is laid out before the loss is known."""
    shapes, ones = list(map(matrix_shape, jax.tree.leaves(params))), jnp.ones_like(flatten(params))
    return Estimate(shapes, [identity_axes(shape, max_side, ones.dtype) for shape in shapes], ones)


def identity_axes(shape: tuple[int, int], max_side: int, dtype: np.dtype) -> Axes:
    left, right = (jnp.eye(side, dtype=dtype) if 1 < side <= max_side else None for side in shape)
    return left, right


def kronecker_estimate(
    linear: Linearization, max_side: int, shapes: list[tuple[int, int]] | None = None
) -> Estimate:
    """Sides longer than `max_side` are not rotated. Its trace is that of `JᵀJ`.

    Without `shapes`, each leaf is taken as the matrix that the model multiplies by.
    """
    params = linear.params
    pairs = zip(linear.terms, linear.modes, strict=True)
    terms = [_with_few_rows(term, mode, params) for term, mode in pairs]
    samples = [jax.eval_shape(functools.partial(_first_blocks, *pair), params) for pair in terms]
    shapes = shapes or list(map(matrix_shape, jax.tree.leaves(params), *samples))
    entries = max(sum(leaf.size for leaf in jax.tree.leaves(blocks)) for blocks in samples)

    def total(of_block: Callable[..., PyTree], settings: list[PyTree], rows: float) -> PyTree:
        def of_blocks(blocks: list[jax.Array | Outer]) -> PyTree:
            return list(map(of_block, map(_as_matrices, blocks, shapes), settings))

        def of_term(term: Term, mode: Mode) -> PyTree:
            length = max(1, sizes().kronecker_entries // entries)
            return sum_over_rows(of_blocks, term, mode, params, length, rows / term.width(params))

        return functools.reduce(optax.tree.add, [of_term(*pair) for pair in terms])

    sides = [[1 < side <= max_side for side in shape] for shape in shapes]
    axes = jax.tree.map(principal_axes, total(covariances, sides, _SAMPLE_ROWS))
    return Estimate(shapes, axes, flatten(total(_squares, axes, math.inf)))


def _with_few_rows(term: Term, mode: Mode, params: PyTree) -> tuple[Term, Mode]:
    width = term.width(params)
    if width <= _ROWS_PER_EXAMPLE or mode == "forward":
        return term, mode
    signs = random_signs((_ROWS_PER_EXAMPLE, width)) / width**0.5

    def sums(params: PyTree, flipped_example: tuple[PyTree, jax.Array]) -> jax.Array:
        example, flips = flipped_example
        return jnp.sum(signs * (flips * term.example_residuals(params, example)), axis=1)

    # With the same sums for all examples, the other directions of the outputs would seem flat.
    flips = jax.random.rademacher(jax.random.key(1), (term.count, width), jnp.int8)
    return dataclasses.replace(term, example_residuals=sums, examples=(term.examples, flips)), mode


def _first_blocks(term: Term, mode: Mode, params: PyTree) -> list[Block]:
    example = jax.tree.map(lambda leaf: leaf[None], term.first_example)
    return jacobian_blocks(term, mode, params, example, jnp.ones(1, flatten(params).dtype))


def matrix_shape(leaf: jax.Array, *blocks: Block) -> tuple[int, int]:
    for block in blocks:
        if isinstance(block, Outer):
            return block.left.shape[2], block.right.shape[2]
    return math.prod(leaf.shape[:-1]), math.prod(leaf.shape[-1:])


def _as_matrices(block: jax.Array | Outer, shape: tuple[int, int]) -> jax.Array | Outer:
    if isinstance(block, Outer) and block.left.shape[2] == shape[0]:
        return block
    rows = columns(block)
    return rows.reshape(len(rows), *shape)


def covariances(block: jax.Array | Outer, sides: list[bool]) -> Axes:
    """`Σ G Gᵀ` and `Σ Gᵀ G` over the rows, each as a matrix `G`."""

    def of_side(side: int) -> jax.Array:
        if not isinstance(block, Outer):
            matrices = block.mT if side else block
            return jnp.einsum("rmn,rpn->mp", matrices, matrices)
        own, other = block[side], block[1 - side]
        overlaps = jnp.sum(other[:, :, None] * other[:, None], axis=-1)
        weighted = jnp.sum(overlaps[..., None] * own[:, None], axis=2)
        return jnp.einsum("rkm,rkp->mp", weighted, own)

    return of_side(0) if sides[0] else None, of_side(1) if sides[1] else None


def principal_axes(covariance: jax.Array) -> jax.Array:
    return jnp.linalg.eigh(covariance)[1]


def _squares(block: jax.Array | Outer, axes: Axes) -> jax.Array:
    """The sum of the squared rows, once they are rotated."""
    if not isinstance(block, Outer):
        return jnp.sum(rotated(axes, block) ** 2, axis=0)
    left, right = (rotated((None, side), factor) for side, factor in zip(axes, block, strict=True))
    pairs = [factor[:, :, None] * factor[:, None] for factor in (left, right)]
    return jnp.maximum(0, jnp.einsum("rklm,rkln->mn", *pairs))


def rotated(axes: Axes, matrices: jax.Array) -> jax.Array:
    left, right = axes
    matrices = matrices if left is None else jnp.einsum("...mn,mp->...pn", matrices, left)
    return matrices if right is None else matrices @ right
