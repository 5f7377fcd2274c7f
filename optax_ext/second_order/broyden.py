"""Dense quasi-Newton directions: BFGS and its self-scaled relatives, with one shared update."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree, check_dense_size, checked_max_size
from optax_ext.curvature.derivatives import balanced_hessian, hessian_product
from optax_ext.second_order.direction import Direction, Move, headroom
from optax_ext.second_order.inverse_hessian import InverseHessian
from optax_ext.vectors import all_finite, dot, flatten, matmul

_MOST_HEADROOM = 100
_FEW_WEIGHTS, _SPREAD = 16, 50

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


def _own_units(move: Move) -> jax.Array:
    """A diagonal `H` that follows each weight's units: by its curvature, for few weights."""
    loss, params = move.inputs.loss, move.inputs.params
    if loss is None or move.s.size > _FEW_WEIGHTS:
        return _relative_metric(flatten(params))
    _, units = balanced_hessian(hessian_product(loss, params), move.s, columns_at_once=None)
    return _relative_metric(units)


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
        sizes = jnp.abs(weights)
        have_units = jnp.max(sizes) > _SPREAD * jnp.min(sizes, where=sizes > 0, initial=jnp.inf)
        is_relative = have_units & (self.tuned_start and weights.size <= _FEW_WEIGHTS)
        matrix = InverseHessian.identity(weights).reset(is_relative, _relative_metric(weights))
        return BroydenMemory(matrix, jnp.zeros((), bool), is_relative, jnp.ones((), weights.dtype))

    def direction(self, move: Move, memory: BroydenMemory) -> tuple[jax.Array, BroydenMemory]:
        s, y, has_pair = move.unit_pair()
        first_scale = (headroom(s.size, _MOST_HEADROOM) if self.tuned_start else 1) / dot(
            y, memory.inverse_hessian.diagonal * y
        )
        first_scale = jnp.where(has_pair & ~memory.is_scaled, first_scale, 1)
        matrix = memory.inverse_hessian.scaled(first_scale)
        hy, direction = matrix.times(jnp.stack([y, move.updates]))

        h, along = dot(y, hy), dot(s, move.last_updates)
        tau, phi = self.member(along / (first_scale * memory.last_energy) * along, h, s.size)
        rows = jnp.stack([hy, s - hy / h, s])
        weights = jnp.stack([-1 / (h * tau), phi * h / tau, jnp.ones_like(h)])
        is_sound = (h > 0) & (tau > 0) & all_finite((rows, weights))
        rows, weights = jnp.where(is_sound, rows, 0), jnp.where(is_sound, weights, 0)
        growth = jnp.where(is_sound, 1 / tau, 1)
        direction = growth * direction + matmul(weights * matmul(rows, move.updates), rows)

        energy, is_idle = dot(direction, move.updates), jnp.all(move.updates == 0)
        is_uphill = ~is_idle & ~((energy > 0) & jnp.isfinite(energy))
        restarts = move.has_failed | is_uphill | (has_pair & ~is_sound)
        is_scaled = (memory.is_scaled | has_pair) & ~restarts
        # A failure may come from the weights' units, so each one switches to the other kind.
        is_relative = memory.is_relative ^ move.has_failed

        def restarted() -> tuple[jax.Array, jax.Array]:
            metric = jax.lax.cond(
                restarts & is_relative, lambda: _own_units(move), lambda: jnp.ones_like(s)
            )
            metric = jnp.where(restarts, metric, matrix.diagonal)
            return metric, dot(move.updates, metric * move.updates)

        metric, energy = jax.lax.cond(is_scaled, lambda: (matrix.diagonal, energy), restarted)
        return move.or_afresh(direction, is_scaled, metric), BroydenMemory(
            matrix.scaled(growth).plus(weights, rows).reset(restarts, metric),
            is_scaled,
            is_relative,
            jnp.where(is_idle, memory.last_energy, jnp.nan_to_num(energy)),
        )
