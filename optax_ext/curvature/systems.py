"""The damped system `(JᵀJ + l2 I + damping D) x = b`, solved on its smaller side."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core.primitives import cholesky_p

from optax_ext.curvature.linearization import Linearization
from optax_ext.curvature.rows import Block, columns, multiply
from optax_ext.curvature.tall import column_order, normal_matrix
from optax_ext.curvature.wide import gram_matrix, is_cheaper_factored
from optax_ext.vectors import divide, norm, unflatten


class RightHandSide(NamedTuple):
    """`b = Jᵀ residual + rest`, with `total` for `b` itself where it is already known.

    On the wide side, `rest` needs Woodbury's identity, which cancels badly; `residual` does not.
    """

    residual: jax.Array
    rest: jax.Array | None = None
    total: jax.Array | None = None


Solve = Callable[[RightHandSide], jax.Array]


class System(NamedTuple):
    """`factorise(damping)` gives a solver, whose results are NaN if the damping is too small."""

    factorise: Callable[[jax.Array], Solve]
    trace: jax.Array  # Of `JᵀJ`.
    metric: jax.Array | float  # The diagonal of `D`.
    diagonal: jax.Array  # Of the matrix that is factorised, undamped, in units of the damping.
    typical_change: Callable[[jax.Array], jax.Array]  # `‖J v‖` where the signs of `v` are random.


def damped_system(
    linear: Linearization, l2: jax.Array | float, scaling: str, max_size: int
) -> System:
    residuals, weights = linear.residuals.size, linear.weights.size
    # Marquardt's `D` is no outer product, so the factored `JJᵀ` has no room for it.
    is_tall = residuals >= weights or scaling == "marquardt"
    if (side := weights if is_tall else residuals) > max_size:
        raise ValueError(
            f"{residuals:,} residuals and {weights:,} weights with scaling={scaling!r} need a "
            f"{side:,} × {side:,} matrix, and `max_size` is {max_size:,}. Use smaller batches, a "
            "smaller model or `ox.lbfgs()`, or raise `max_size` if there is memory for it."
        )
    return _tall_system(linear, l2, scaling) if is_tall else _wide_system(linear, l2, max_size)


def _tall_system(linear: Linearization, l2: jax.Array | float, scaling: str) -> System:
    pairs = zip(linear.terms, linear.modes, strict=True)
    matrix = functools.reduce(jnp.add, [normal_matrix(*pair, linear.params) for pair in pairs])
    order = column_order(linear.params)
    back = np.argsort(order)
    diagonal = _diagonal(matrix)
    metric = jnp.ones_like(diagonal)
    if scaling == "marquardt":
        metric = jnp.where(diagonal + l2 > 0, diagonal + l2, metric)

    def factorise(damping: jax.Array) -> Solve:
        solve_ordered = _cholesky_solver(matrix, l2 + damping * metric)

        def solve(rhs: RightHandSide) -> jax.Array:
            total = rhs.total
            if total is None:
                total = linear.pull(rhs.residual) + (0 if rhs.rest is None else rhs.rest)
            return solve_ordered(total[order])[back]

        return solve

    def typical_change(sizes: jax.Array) -> jax.Array:
        return norm(jnp.sqrt(diagonal + l2) * sizes[order])

    return System(
        factorise, jnp.sum(diagonal), metric[back], (diagonal + l2) / metric, typical_change
    )


def _wide_system(linear: Linearization, l2: jax.Array | float, max_size: int) -> System:
    blocks = linear.blocks_at(linear.params)
    _check_plain_columns(blocks, max_size)
    rows = [term.count * width for term, width in zip(linear.terms, linear.widths, strict=True)]
    matrix = gram_matrix(blocks, rows, linear.dtype)

    def factorise(damping: jax.Array) -> Solve:
        shift = l2 + damping
        solve_small = _cholesky_solver(matrix, shift)

        def solve(rhs: RightHandSide) -> jax.Array:
            if rhs.rest is None:
                return linear.pull(solve_small(rhs.residual))
            free = rhs.rest / shift
            return free + linear.pull(solve_small(rhs.residual - linear.push(free)))

        return solve

    def typical_change(sizes: jax.Array) -> jax.Array:
        scale = norm(sizes)
        squares = unflatten(divide(sizes, scale) ** 2, optax.tree.cast(linear.params, linear.dtype))
        parts = zip(jax.tree.map(jnp.square, blocks), rows, strict=True)
        return scale * jnp.sqrt(l2 + sum(multiply(part, squares, n).sum() for part, n in parts))

    diagonal = _diagonal(matrix)
    return System(factorise, jnp.sum(diagonal), 1.0, diagonal + l2, typical_change)


def _check_plain_columns(terms: list[list[Block]], max_size: int) -> None:
    entries = sum(
        jax.eval_shape(columns, block).size
        for blocks in terms
        for block in blocks
        if block is not None and not is_cheaper_factored(block, block)
    )
    if entries > 4 * max_size**2:
        raise ValueError(
            f"The weights outside dense layers need a Jacobian of {entries:,} entries, and "
            f"`max_size`={max_size:,} allows {4 * max_size**2:,}. Use smaller batches or "
            "`ox.lbfgs()`, or raise `max_size` if there is memory for it."
        )


def _cholesky_solver(
    upper: jax.Array, shift: jax.Array | float
) -> Callable[[jax.Array], jax.Array]:
    # The transpose is free, as LAPACK stores by columns. The bare primitive skips the clearing of
    # the triangle that nothing reads, which takes as long as the factorisation.
    shifted = upper.T.at[jnp.diag_indices(len(upper))].add(shift)
    factor = cholesky_p.bind(shifted)
    return functools.partial(jax.scipy.linalg.cho_solve, (factor, True))


def _diagonal(matrix: jax.Array) -> jax.Array:
    # `jnp.diagonal` and `jnp.trace` read the whole matrix.
    return matrix.ravel()[:: len(matrix) + 1]
