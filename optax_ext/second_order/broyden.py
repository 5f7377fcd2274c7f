"""Dense quasi-Newton directions: BFGS and its self-scaled relatives, with one shared update."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree, check_dense_size, checked_max_size
from optax_ext.curvature.derivatives import balanced_hessian, estimated_units, hessian_product
from optax_ext.second_order.direction import Direction, Move, headroom
from optax_ext.second_order.inverse_hessian import Correction, InverseHessian
from optax_ext.vectors import FORMULA_WEIGHTS, all_finite, dot, flatten, is_network, largest

_MOST_HEADROOM = 100
# If a formula's weights spread this much in size, each has its own units.
_SPREAD = 50

# From `b`, `h` and the number of weights, a member of the family gives `τ` and `φ`.
Member = Callable[[jax.Array, jax.Array, int], tuple[jax.Array, jax.Array]]


def scale_by_bfgs(
    max_size: int | None = None, *, tuned_start: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Multiplies the updates by the BFGS estimate `H` of the inverse Hessian.

    With the last step `s`, the change `y` of the gradient, and `v = s / y·s − Hy / y·Hy`:

        H ← (H − Hy Hyᵀ / y·Hy + φ (y·Hy) v vᵀ) / τ + s sᵀ / y·s

    BFGS has `τ = φ = 1`. `H` starts from `(y·s / y·y) I`, skips pairs without positive curvature,
    and starts afresh after a step that did not move. `update` needs `params`. It takes `y` from
    `grad` if that is given, and else from the updates.

    Args:
        max_size: The most weights to accept; 16,384 by default.
        tuned_start: Departs from that first `H` where another is better. For many weights it is up
            to 100 times larger, and the direction then needs a search that finds its own first
            trial. For up to 16 weights that differ more than 50-fold in size, as those of a
            formula with units do, it is a multiple of their squares.

    References:
        Nocedal and Wright, Numerical Optimization, 2006, section 6.1.
    """
    return _Broyden(tuned_start, _bfgs, checked_max_size(max_size)).transformation()


def scale_by_ssbfgs(max_size: int | None = None) -> optax.GradientTransformationExtraArgs:
    """`scale_by_bfgs` with self-scaling: `τ = min(1, 1 / b)`, where `b = s·H⁻¹s / y·s`.

    References:
        Al-Baali, Numerical experience with a class of self-scaling quasi-Newton algorithms, 1998.
    """
    return _Broyden(False, _ssbfgs, checked_max_size(max_size)).transformation()


def scale_by_ssbroyden(max_size: int | None = None) -> optax.GradientTransformationExtraArgs:
    """`scale_by_bfgs` with both `τ` and `φ` chosen anew at each step.

    References:
        Urbán, Stefanou and Pons, Unveiling the optimization process of physics informed neural
        networks, 2025.
    """
    return _Broyden(False, _ssbroyden, checked_max_size(max_size)).transformation()


def broyden_update(
    s: jax.Array, hy: jax.Array, h: jax.Array, tau: jax.Array, phi: jax.Array
) -> Correction:
    """`H ← (H − Hy Hyᵀ / h + φ h v vᵀ) / τ + s sᵀ`, for `h = y·Hy` and a pair with `y·s = 1`.

    With `τ = φ = 1` this is BFGS: `H ← (I − s yᵀ) H (I − y sᵀ) + s sᵀ`.
    """
    v = s - hy / h
    return Correction(1 / tau, [-1 / (h * tau), phi * h / tau, jnp.ones_like(h)], [hy, v, s])


def _bfgs(b: jax.Array, h: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    return jnp.ones_like(b), jnp.ones_like(b)


def _ssbfgs(b: jax.Array, h: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    return jnp.minimum(1, 1 / b), jnp.ones_like(b)


def _ssbroyden(b: jax.Array, h: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    if size == 1:
        return _ssbfgs(b, h, size)
    a = b * h - 1
    rho = jnp.minimum(1, 1 / (b * (1 + jnp.sqrt(a / (1 + a)))))
    theta = jnp.maximum((rho - 1) / a, jnp.minimum(1 / rho, (1 - b) / b))
    sigma = 1 + a * theta
    q, shrink = jnp.abs(sigma) ** (1 / (1 - size)), jnp.minimum(1, 1 / b)
    tau = jnp.where(theta <= 0, jnp.minimum(q * shrink, sigma), shrink * jnp.minimum(q, 1 / theta))
    # As `a` goes to zero so does `v`, and `θ` is all rounding.
    is_defined = (a > jnp.finfo(a.dtype).eps ** 0.5) & (sigma > 0)
    return optax.tree.where(is_defined, (tau, (1 - theta) / sigma), _ssbfgs(b, h, size))


def _first_diagonal(move: Move, is_relative: jax.Array) -> jax.Array:
    """Ones, or each weight's units: by its curvature, or in a network by its size."""
    loss, params = move.inputs.loss, move.inputs.params
    if loss is None or is_network(params):
        return jnp.where(is_relative, _relative_metric(flatten(params)), 1)

    def by_curvature() -> jax.Array:
        product = hessian_product(loss, params)
        if move.s.size <= FORMULA_WEIGHTS:
            return _relative_metric(balanced_hessian(product, move.s, columns_at_once=None)[1])
        return _relative_metric(jnp.nan_to_num(estimated_units(product, move.s), posinf=0))

    return jax.lax.cond(is_relative, by_curvature, lambda: jnp.ones_like(move.s))


def _relative_metric(weights: jax.Array) -> jax.Array:
    """The squared weights, with the largest as one. A weight of zero counts as the largest."""
    squares = (weights / jnp.max(jnp.abs(weights))) ** 2
    return jnp.where(squares > 0, squares, 1)


class BroydenMemory(NamedTuple):
    inverse_hessian: InverseHessian
    is_scaled: jax.Array  # False while `H` is a bare diagonal.
    is_relative: jax.Array  # Whether `H` started in the weights' own units.
    last_energy: jax.Array  # `g·Hg` of the last direction.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Broyden(Direction):
    needs_loss = False
    tuned_start: bool = jax.tree.static()
    member: Member = jax.tree.static()
    max_size: int = jax.tree.static()

    def empty_memory(self, params: PyTree) -> BroydenMemory:
        weights = flatten(params)
        check_dense_size(weights, self.max_size, instead="`ox.lbfgs()`")
        matrix, is_relative = InverseHessian.identity(weights), jnp.zeros((), bool)
        if self.tuned_start and weights.size <= FORMULA_WEIGHTS:
            sizes = jnp.abs(weights)
            is_relative = sizes.max() > _SPREAD * sizes.min(where=sizes > 0, initial=jnp.inf)
            matrix = matrix._replace(diagonal=jnp.where(is_relative, _relative_metric(weights), 1))
        return BroydenMemory(matrix, jnp.zeros((), bool), is_relative, jnp.ones((), weights.dtype))

    def direction(self, move: Move, memory: BroydenMemory) -> tuple[jax.Array, BroydenMemory]:
        (s, y, has_pair), g = move.unit_pair(), move.updates
        hy, hg = memory.inverse_hessian.times([y, g])
        h, along = dot(y, hy), dot(s, move.last_updates)

        # The first pair gives `H` its scale.
        most = headroom(s.size, _MOST_HEADROOM) if self.tuned_start else 1
        scale = jnp.where(has_pair & ~memory.is_scaled, most / h, 1)
        hy, h = scale * hy, scale * h
        tau, phi = self.member(along / (scale * memory.last_energy) * along, h, s.size)
        correction = broyden_update(s, hy, h, tau, phi)

        is_sound = (h > 0) & (tau > 0) & all_finite((correction.weights, correction.rows))
        correction = correction.or_nothing(is_sound)
        correction = correction._replace(growth=scale * correction.growth)
        direction = correction.times(g, hg)

        energy, is_idle = dot(direction, g), largest(g) == 0
        is_uphill = ~is_idle & ~((energy > 0) & jnp.isfinite(energy))
        restarts = move.has_failed | is_uphill | (has_pair & ~is_sound)
        is_scaled = (memory.is_scaled | has_pair) & ~restarts
        # A failure may come from the weights' units, so each one switches to the other kind.
        is_relative = memory.is_relative ^ move.has_failed
        matrix = memory.inverse_hessian.corrected(correction, is_kept=~restarts)

        def afresh() -> tuple[jax.Array, jax.Array, jax.Array]:
            first = _first_diagonal(move, restarts & is_relative)
            diagonal = jnp.where(restarts, first, matrix.diagonal)
            return move.steepest(diagonal), diagonal, dot(g, diagonal * g)

        direction, diagonal, energy = jax.lax.cond(
            is_scaled, lambda: (direction, matrix.diagonal, energy), afresh
        )
        energy = jnp.where(is_idle, memory.last_energy, jnp.nan_to_num(energy))
        matrix = matrix._replace(diagonal=diagonal)
        return direction, BroydenMemory(matrix, is_scaled, is_relative, energy)
