"""One example's convex loss as a sum of squares, `loss(centre + δ) ≈ ‖r + Sδ‖² + constant`.

Softmax and Huber's loss have directions without curvature. Each gets just enough of it to carry its
slope, and so does one with negative curvature.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_ext.checks import PyTree
from optax_ext.vectors import divide

Loss = Callable[[jax.Array], jax.Array]


class DenseSquare(NamedTuple):
    root: jax.Array  # S
    offset: jax.Array  # r

    def residuals(self, change: jax.Array) -> jax.Array:
        return self.offset + jnp.sum(self.root * change, axis=1)


def dense_square(loss: Loss, centre: jax.Array) -> DenseSquare:
    """For any loss of a vector, by Cholesky's elimination."""
    slope, curvature = jax.grad(loss)(centre) / 2, jax.jacrev(jax.grad(loss))(centre) / 2
    least = _least_curvature(slope, centre.size * curvature)

    def eliminate(rest: PyTree, is_pivot: jax.Array) -> PyTree:
        curvature, slope = rest
        row = jnp.sum(is_pivot[:, None] * curvature, axis=0)
        pivot = jnp.sum(is_pivot * row)
        root = jnp.sqrt(jnp.maximum(pivot, least))
        # No entry of a convex loss's root is larger, and rounding must not make one so.
        bound = jnp.sqrt(jnp.maximum(jnp.diagonal(curvature), 0)) * (pivot > least)
        row = jnp.where(is_pivot, root, jnp.clip(row / root, -bound, bound))
        offset = jnp.sum(is_pivot * slope) / root
        return (curvature - jnp.outer(row, row), slope - offset * row), (row, offset)

    pivots = jnp.eye(centre.size, dtype=bool)
    return DenseSquare(*jax.lax.scan(eliminate, (curvature, slope), pivots)[1])


class SlimSquare(NamedTuple):
    """For each row of outputs, `Sδ = (√d (δ - m), √e m)`, where `m = d·δ / Σd`.

    So `SᵀS` is `diag(d)` where `e = Σd`, and softmax's `diag(d) - ddᵀ / Σd` where `e = 0`.
    """

    root: jax.Array  # √d
    root_of_mean: jax.Array  # √e
    offset: jax.Array

    def residuals(self, change: jax.Array) -> jax.Array:
        change, diagonal = change.reshape(self.root.shape), self.root**2
        mean = _sum(diagonal / _sum(diagonal) * change)
        parts = self.root * (change - mean), self.root_of_mean * mean
        return self.offset + jnp.concatenate(parts, axis=1).ravel()


def slim_square(loss: Loss, centre: jax.Array) -> SlimSquare:
    """For a loss of a matrix, in the memory of a few such matrices.

    The slope is exact for any loss. The curvature is exact for one that treats each entry by
    itself, and for the cross-entropies of a softmax over each row.
    """
    slope, pull_back = jax.vjp(jax.grad(lambda z: loss(z) / 2), centre)

    def hessian_times(vector: jax.Array) -> jax.Array:
        return pull_back(vector.astype(centre.dtype))[0]

    # A softmax ignores a shift of its whole row, so that shows the entries' own curvature.
    own = jnp.maximum(hessian_times(jnp.ones_like(centre)), 0)
    shared = _softmax_diagonal(hessian_times, jnp.where(slope == 0, -jnp.inf, centre))
    own += _least_curvature(slope, own + shared)
    diagonal, total = own + shared, _sum(slope)
    root, root_of_mean = jnp.sqrt(diagonal), jnp.sqrt(_sum(own))
    offsets = (slope - diagonal / _sum(diagonal) * total) / root, total / root_of_mean
    return SlimSquare(root, root_of_mean, jnp.concatenate(offsets, axis=1).ravel())


def _softmax_diagonal(hessian_times: Loss, logits: jax.Array) -> jax.Array:
    """`b`, for a Hessian with the entries `-b_i q_j` off its diagonal, where `q = b / Σb`.

    It is read from the columns of the two largest logits, which are the last to underflow.
    """
    places = jnp.arange(logits.shape[1])
    is_first = places == jnp.argmax(logits, axis=1, keepdims=True)
    is_second = places == jnp.argmax(jnp.where(is_first, -jnp.inf, logits), axis=1, keepdims=True)
    first, second = (jnp.maximum(-hessian_times(x), 0) for x in (is_first, is_second))
    by_first, by_second = (_sum(jnp.where(is_first | is_second, 0, x)) for x in (first, second))
    # The ratio of the two shares. If no third class tells it, the logits do.
    gap = jnp.nan_to_num(_sum(jnp.where(is_first, logits, 0) - jnp.where(is_second, logits, 0)))
    ratio = jnp.where(by_second > 0, divide(by_first, by_second), jnp.exp(jnp.minimum(gap, 30)))
    of_first = _sum(jnp.where(is_second & ~is_first, first, 0)) * ratio
    scaled = jnp.where(is_first, of_first, first)  # `b` times the first share.
    return scaled * divide(_sum(scaled), of_first)


def _least_curvature(slope: jax.Array, curvature: jax.Array) -> jax.Array:
    info = jnp.finfo(slope.dtype)
    rounding = info.eps * jnp.max(jnp.abs(curvature))
    return rounding + info.eps**2 * jnp.max(jnp.abs(slope)) + info.tiny


def _sum(rows: jax.Array) -> jax.Array:
    return jnp.sum(rows, axis=1, keepdims=True)
