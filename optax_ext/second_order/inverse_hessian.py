"""A dense symmetric matrix that takes low-rank corrections cheaply."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_ext.vectors import changed_if, dot, dot_with_rows, matmul, plus_diagonal

_ROWS = 48


class Correction(NamedTuple):
    """`H ← growth · H + Σ_k weights[k] rows[k] rows[k]ᵀ`."""

    growth: jax.Array
    weights: list[jax.Array]
    rows: list[jax.Array]

    def or_nothing(self, is_sound: jax.Array) -> "Correction":
        terms = jax.tree.map(lambda x: jnp.where(is_sound, x, 0), (self.weights, self.rows))
        return Correction(jnp.where(is_sound, self.growth, 1), *terms)

    def times(self, vector: jax.Array, old_product: jax.Array) -> jax.Array:
        """The corrected `H` times `vector`, from the product with the old one."""
        terms = zip(self.weights, self.rows, strict=True)
        return sum((w * dot(row, vector) * row for w, row in terms), self.growth * old_product)


class InverseHessian(NamedTuple):
    """`diag(diagonal) + scale · matrix + Σ_k weights[k] rows[k] rows[k]ᵀ`.

    Corrections wait in `rows`, so most steps only read the matrix, and only once.
    """

    diagonal: jax.Array
    scale: jax.Array
    matrix: jax.Array
    weights: jax.Array
    rows: jax.Array
    used: jax.Array

    @staticmethod
    def identity(like: jax.Array) -> "InverseHessian":
        def zeros(*shape: int) -> jax.Array:
            return jnp.zeros(shape, like.dtype)

        size = like.size
        return InverseHessian(
            zeros(size) + 1,
            zeros(),
            zeros(size, size),
            zeros(_ROWS),
            zeros(_ROWS, size),
            jnp.int32(0),
        )

    def times(self, vectors: Sequence[jax.Array]) -> jax.Array:
        """The product with each vector, as rows."""
        waiting = matmul(dot_with_rows(self.rows, vectors) * self.weights, self.rows)
        stacked = jnp.stack(vectors)
        return self.diagonal * stacked + self.scale * matmul(stacked, self.matrix) + waiting

    def corrected(self, correction: Correction, is_kept: jax.Array) -> "InverseHessian":
        """After the correction, or zero unless `is_kept`."""
        growth, count = jnp.where(is_kept, correction.growth, 0), len(correction.rows)
        weights = jnp.where(is_kept, jnp.stack(correction.weights), 0)
        insert = functools.partial(
            jax.lax.dynamic_update_slice_in_dim, start_index=self.used, axis=0
        )
        added = InverseHessian(
            diagonal=growth * self.diagonal,
            scale=growth * self.scale,
            matrix=self.matrix,
            weights=insert(growth * self.weights, weights),
            rows=insert(self.rows, jnp.stack(correction.rows)),
            used=self.used + count,
        )
        is_full = added.used + count > _ROWS
        return changed_if(is_full, InverseHessian._folded, added)

    def _folded(self) -> "InverseHessian":
        # Self-scaling amplifies any asymmetry until the matrix is indefinite. With only signs
        # between the two factors, entries (i, j) and (j, i) round alike.
        rows = jnp.sqrt(jnp.abs(self.weights))[:, None] * self.rows
        matrix = self.scale * self.matrix + matmul(jnp.sign(self.weights) * rows.T, rows)
        return self._replace(
            diagonal=jnp.zeros_like(self.diagonal),
            scale=jnp.ones_like(self.scale),
            matrix=plus_diagonal(matrix, self.diagonal),
            weights=jnp.zeros_like(self.weights),
            used=jnp.zeros_like(self.used),
        )
