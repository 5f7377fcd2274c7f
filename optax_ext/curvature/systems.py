"""Ways to solve `(JᵀJ + l2 I + damping D) x = b`, and the choice among them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core.primitives import cholesky_p

from optax_ext.checks import check_choice, checked_count, checked_max_size
from optax_ext.curvature.jacobian import Block, Linearization, columns, multiply
from optax_ext.curvature.kronecker import kronecker_estimate
from optax_ext.curvature.krylov import truncated_cg
from optax_ext.curvature.orthogonal import with_diagonal
from optax_ext.curvature.sketch import sketched
from optax_ext.curvature.tall import Rows, column_order, normal_matrix
from optax_ext.curvature.wide import gram_matrix, is_cheaper_factored
from optax_ext.objectives.examples import Term
from optax_ext.sharding import count_devices
from optax_ext.sizes import sizes
from optax_ext.vectors import divide, dot, norm, plus_diagonal, random_signs, unflatten

type Scaling = Literal["identity", "marquardt"]
type Jacobian = Literal["auto", "forward", "reverse"]
type Mask = jax.Array | None

CG_STEPS = 12
_MAX_SIDE = 2048  # The axes of a wider layer cost more than they save.
_PARALLEL = 8  # Columns whose angle is less than this many epsilons.
_PATIENCE = 16  # A solve that keeps gaining may take this many times `cg_steps`.


class RightHandSide(NamedTuple):
    """`b = Jᵀ residual + rest`, with `total` for `b` itself where it is already known.

    On the wide side, `rest` needs Woodbury's identity, which cancels badly; `residual` does not.
    """

    residual: jax.Array
    rest: jax.Array | None = None
    total: jax.Array | None = None

    def whole(self, linear: Linearization) -> jax.Array:
        if self.total is not None:
            return self.total
        return linear.pull(self.residual) + (0 if self.rest is None else self.rest)


Solve = Callable[[RightHandSide], jax.Array]


class System(NamedTuple):
    """`factorise(damping)` gives a solver, whose results are NaN if the damping is too small.

    `factorise(damping, is_free)` solves for the marked weights alone, and gives zero for the rest.
    """

    factorise: Callable[..., Solve]
    trace: jax.Array  # Of `JᵀJ`.
    metric: jax.Array | float  # The diagonal of `D`.
    diagonal: jax.Array  # Of the matrix that is factorised, undamped, in units of the damping.
    typical_change: Callable[[jax.Array], jax.Array]  # `‖J v‖` where the signs of `v` are random.
    # `Σ e / (e + shift)` over the eigenvalues `e` of `JᵀJ`: how many directions the data decide.
    effective_size: Callable[[jax.Array], jax.Array]
    # For a shift, `v ↦ v·(JᵀJ + shift I)⁻¹v`, where a solve would give it less exactly.
    inverse_form: Callable[[jax.Array], Callable[[jax.Array], jax.Array]] | None = None
    has_squares: bool = True  # Whether it forms squares of `J`, and so loses half of the digits.
    pull: Callable[[jax.Array], jax.Array] | None = None  # A quicker `Jᵀ vector`, if it has one.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Solver:
    cg_steps: int
    scaling: str = jax.tree.static()
    jacobian: str = jax.tree.static()
    max_size: int = jax.tree.static()
    sketch: int | None = jax.tree.static(default=None)  # Its rows.
    solves_often: bool = jax.tree.static(default=False)  # With one Jacobian, which pays to keep it.

    def system(self, linear: Linearization, l2: jax.Array | None) -> System:
        """On the smaller side if that fits a matrix, and else without one."""
        residuals, weights = linear.residuals.size, linear.weights.size
        penalty = 0.0 if l2 is None else l2
        # Marquardt's `D` is no outer product, so the factored `JJᵀ` has no room for it.
        if residuals >= weights or self.scaling == "marquardt":
            if weights <= self.max_size and self.sketch is not None:
                return _sketched_system(linear, penalty, self.scaling, self.sketch)
            if weights <= self.max_size and self.solves_often and _has_room_for_rows(linear):
                return _system_with_rows(linear, penalty, self.scaling)
            if weights <= self.max_size:
                return _tall_system(linear, penalty, self.scaling, _matrix_of(linear, linear.terms))
        elif residuals <= self.max_size:
            blocks = linear.blocks_at(linear.params)
            if _count_plain_entries(blocks) <= 4 * self.max_size**2:
                return _wide_system(linear, blocks, penalty)
        return _matrix_free_system(linear, penalty, self.scaling, self.max_size, self.cg_steps)


def checked_solver(
    scaling: Scaling = "identity",
    jacobian: Jacobian = "auto",
    max_size: int | None = None,
    cg_steps: int = CG_STEPS,
    sketch: int | None = None,
) -> Solver:
    check_choice("scaling", scaling, ("identity", "marquardt"))
    check_choice("jacobian", jacobian, ("auto", "forward", "reverse"))
    steps = checked_count("cg_steps", cg_steps)
    rows = None if sketch is None else checked_count("sketch", sketch)
    return Solver(steps, scaling, jacobian, checked_max_size(max_size), rows)


def orthogonal_system(
    linear: Linearization, triangle: jax.Array, l2: jax.Array | float, scaling: str
) -> System:
    """From the triangle of `J = QR`."""
    diagonal, epsilon = jnp.sum(triangle**2, axis=0), jnp.finfo(linear.dtype).eps
    lengths, metric = jnp.sqrt(diagonal), _damping_metric(diagonal + l2, scaling)
    # Redundant weights would drift with the rounding of the gradient, unless they stay damped.
    is_redundant = jnp.abs(jnp.diagonal(triangle)) < _PARALLEL * epsilon * lengths
    least = l2 + jnp.where(is_redundant, epsilon * diagonal, 0)

    def factorise(damping: jax.Array, is_free: Mask = None) -> Solve:
        roots = _masked(is_free, jnp.sqrt(least + damping * metric), 1)
        factor = with_diagonal(_masked(is_free, triangle), roots).T, True
        return lambda rhs: jax.scipy.linalg.cho_solve(factor, _masked(is_free, rhs.whole(linear)))

    return System(
        factorise,
        jnp.sum(diagonal),
        metric,
        (diagonal + l2) / metric,
        lambda amounts: norm(jnp.hypot(lengths, l2**0.5) * amounts),
        lambda shift: _effective_size(triangle.T @ triangle, shift),
        has_squares=False,
    )


def _sketched_system(
    linear: Linearization, l2: jax.Array | float, scaling: str, rows: int
) -> System:
    """The sketch gives the direction of each solution, and one exact product its length."""
    # Any progress changes the seed, but the last bits, in which devices differ, do not.
    seed = (2**14 * jnp.log2(norm(linear.residuals))).astype(jnp.int32)
    keys = jax.random.split(jax.random.key(seed), len(linear.terms))
    terms = [
        sketched(term, width, rows, key) if term.count > rows and mode == "reverse" else term
        for term, width, mode, key in zip(
            linear.terms, linear.widths, linear.modes, keys, strict=True
        )
    ]
    system = _tall_system(linear, l2, scaling, _matrix_of(linear, terms))

    def factorise(damping: jax.Array, is_free: Mask = None) -> Solve:
        solve_roughly, shift = system.factorise(damping, is_free), l2 + damping * system.metric

        def solve(rhs: RightHandSide) -> jax.Array:
            whole = rhs.whole(linear)
            direction = solve_roughly(rhs._replace(total=whole))
            image = linear.push(direction)
            curvature = dot(image, image) + dot(direction, shift * direction)
            return direction * divide(dot(whole, direction), curvature)

        return solve

    return system._replace(factorise=factorise)


def _has_room_for_rows(linear: Linearization) -> bool:
    is_on_one_device = count_devices([term.examples for term in linear.terms]) == 1
    return is_on_one_device and linear.residuals.size * linear.weights.size <= sizes().kept_entries


def _system_with_rows(linear: Linearization, l2: jax.Array | float, scaling: str) -> System:
    kept = [Rows.of(*pair, linear.params) for pair in zip(linear.terms, linear.modes, strict=True)]
    back = np.argsort(column_order(linear.params))

    def pull(vector: jax.Array) -> jax.Array:
        parts = jax.lax.split(vector, linear.heights)
        return functools.reduce(jnp.add, map(Rows.pull, kept, parts))[back]

    matrix = functools.reduce(jnp.add, map(Rows.normal_matrix, kept))
    return _tall_system(linear.pulled_by(pull), l2, scaling, matrix)._replace(pull=pull)


def _matrix_of(linear: Linearization, terms: Sequence[Term]) -> jax.Array:
    pairs = zip(terms, linear.modes, strict=True)
    return functools.reduce(jnp.add, [normal_matrix(*pair, linear.params) for pair in pairs])


def _tall_system(
    linear: Linearization, l2: jax.Array | float, scaling: str, matrix: jax.Array
) -> System:
    order: Any = column_order(linear.params)
    back: Any = np.argsort(order)
    if np.all(np.diff(order) > 0):
        order = back = ...  # Compiles no kernel.
    diagonal = _diagonal(matrix)
    metric = _damping_metric(diagonal + l2, scaling)

    def factorise(damping: jax.Array, is_free: Mask = None) -> Solve:
        part, shift = matrix, l2 + damping * metric
        if is_free is not None:
            is_kept = is_free[order]
            part, shift = _masked(is_kept[:, None] & is_kept, matrix), _masked(is_kept, shift, 1)
        solve_ordered = _cholesky_solver(part, shift)
        return lambda rhs: solve_ordered(_masked(is_free, rhs.whole(linear))[order])[back]

    def typical_change(amounts: jax.Array) -> jax.Array:
        return norm(jnp.sqrt(diagonal + l2) * amounts[order])

    return System(
        factorise,
        jnp.sum(diagonal),
        metric[back],
        (diagonal + l2) / metric,
        typical_change,
        functools.partial(_effective_size, matrix),
    )


def _wide_system(linear: Linearization, blocks: list[list[Block]], l2: jax.Array | float) -> System:
    rows = linear.heights
    matrix = gram_matrix(blocks, rows, linear.dtype)

    def factorise(damping: jax.Array, is_free: Mask = None) -> Solve:
        shift = l2 + damping
        solve_whole = _cholesky_solver(matrix, shift)

        def pull(vector: jax.Array) -> jax.Array:
            return _masked(is_free, linear.pull(vector))

        def solve_small(vector: jax.Array) -> jax.Array:
            if is_free is None:
                return solve_whole(vector)
            # Single weights cannot be taken out of the factored layers. But each changes the matrix
            # by a rank of one, so the whole one is a good preconditioner.
            return truncated_cg(
                lambda v: linear.push(pull(v)) + shift * v,
                vector,
                tolerance=jnp.finfo(linear.dtype).eps ** 0.5,
                max_products=_PATIENCE * CG_STEPS,
                precondition=solve_whole,
                min_products=CG_STEPS,
            ).solution

        def solve(rhs: RightHandSide) -> jax.Array:
            if rhs.rest is None:
                return pull(solve_small(rhs.residual))
            free = _masked(is_free, rhs.rest / shift)
            # The rest is zero without a penalty, unless an earlier link has shaped the gradient.
            image = jax.lax.cond(
                free.any(), lambda: linear.push(free), lambda: jnp.zeros_like(rhs.residual)
            )
            return free + pull(solve_small(rhs.residual - image))

        return solve

    def typical_change(amounts: jax.Array) -> jax.Array:
        scale = norm(amounts)
        squares = unflatten(
            divide(amounts, scale) ** 2, optax.tree.cast(linear.params, linear.dtype)
        )
        parts = zip(jax.tree.map(jnp.square, blocks), rows, strict=True)
        return scale * jnp.sqrt(l2 + sum(multiply(part, squares, n).sum() for part, n in parts))

    def inverse_form(shift: jax.Array) -> Callable[[jax.Array], jax.Array]:
        solve_small = _cholesky_solver(matrix, shift)

        def form(vector: jax.Array) -> jax.Array:
            # From the rows that made the matrix, as the difference magnifies any other rounding.
            tree, parts = unflatten(vector, linear.params), zip(blocks, rows, strict=True)
            image = jnp.concatenate([multiply(part, tree, n) for part, n in parts])
            return (dot(vector, vector) - dot(image, solve_small(image))) / shift

        return form

    diagonal = _diagonal(matrix)
    return System(
        factorise,
        jnp.sum(diagonal),
        1.0,
        diagonal + l2,
        typical_change,
        functools.partial(_effective_size, matrix),
        inverse_form,
    )


def _matrix_free_system(
    linear: Linearization, l2: jax.Array | float, scaling: str, max_size: int, cg_steps: int
) -> System:
    # Marquardt's `D` is diagonal only in the weights' own axes.
    estimate = kronecker_estimate(linear, min(max_size, _MAX_SIDE) if scaling == "identity" else 0)
    metric, trace = _damping_metric(estimate.diagonal + l2, scaling), jnp.sum(estimate.diagonal)
    push, epsilon = linear.pusher(), jnp.finfo(linear.dtype).eps

    def solve_shifted(shift: jax.Array, vector: jax.Array, is_free: Mask = None) -> jax.Array:
        return truncated_cg(
            lambda v: _masked(is_free, linear.pull(push(v)) + shift * v),
            _masked(is_free, vector),
            tolerance=epsilon**0.75,
            max_products=_PATIENCE * cg_steps,
            precondition=lambda v: _masked(is_free, estimate.solve(shift, v)),
            min_products=cg_steps,
        ).solution

    def factorise(damping: jax.Array, is_free: Mask = None) -> Solve:
        return lambda rhs: solve_shifted(l2 + damping * metric, rhs.whole(linear), is_free)

    def typical_change(amounts: jax.Array) -> jax.Array:
        image = push(amounts * random_signs(amounts.shape))
        return jnp.hypot(norm(image), l2**0.5 * norm(amounts))

    def effective_size(shift: jax.Array) -> jax.Array:
        # Hutchinson's estimate. One probe is off by about the square root of the result.
        probe = linear.pull(random_signs(linear.residuals.shape).astype(linear.dtype))
        return dot(probe, solve_shifted(shift, probe))

    diagonal = (estimate.diagonal + l2) / metric
    return System(factorise, trace, metric, diagonal, typical_change, effective_size)


def _masked(is_free: Mask, array: jax.Array, fill: float = 0) -> jax.Array:
    return array if is_free is None else jnp.where(is_free, array, fill)


def _damping_metric(diagonal: jax.Array, scaling: str) -> jax.Array:
    """`D`, from the diagonal of `JᵀJ + l2 I`."""
    ones = jnp.ones_like(diagonal)
    return jnp.where(diagonal > 0, diagonal, ones) if scaling == "marquardt" else ones


def _count_plain_entries(terms: list[list[Block]]) -> int:
    """Of the part of `J` that the wide side has to form."""
    return sum(
        jax.eval_shape(columns, block).size
        for blocks in terms
        for block in blocks
        if block is not None and not is_cheaper_factored(block, block)
    )


def _effective_size(upper: jax.Array, shift: jax.Array) -> jax.Array:
    root = jnp.sqrt(shift) * jnp.eye(len(upper), dtype=upper.dtype)
    inverse = jax.scipy.linalg.solve_triangular(_cholesky(upper, shift), root, lower=True)
    return jnp.sum(1 - jnp.sum(inverse**2, axis=0))


def _cholesky_solver(
    upper: jax.Array, shift: jax.Array | float
) -> Callable[[jax.Array], jax.Array]:
    return functools.partial(jax.scipy.linalg.cho_solve, (_cholesky(upper, shift), True))


def _cholesky(upper: jax.Array, shift: jax.Array | float) -> jax.Array:
    # The transpose is free, as LAPACK stores by columns. The bare primitive skips the clearing of
    # the triangle that nothing reads, which takes as long as the factorisation.
    return cholesky_p.bind(_as_symmetric(plus_diagonal(upper.T, shift)))


@jax.custom_jvp
def _as_symmetric(lower: jax.Array) -> jax.Array:
    """Unlike the factorisation, its derivative reads both triangles."""
    return lower


_as_symmetric.defjvps(lambda change, *_: jnp.tril(change) + jnp.tril(change, -1).T)


def _diagonal(matrix: jax.Array) -> jax.Array:
    # `jnp.diagonal` and `jnp.trace` read the whole matrix.
    return matrix.ravel()[:: len(matrix) + 1]
