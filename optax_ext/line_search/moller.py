"""Møller's step size, from the curvature along the direction in place of a search."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree, Scalar, check_positive
from optax_ext.curvature.derivatives import hessian_product
from optax_ext.line_search.line import (
    Line,
    LineSearchState,
    Search,
    Trial,
    first_step_size,
    initial_state,
)
from optax_ext.link import Inputs
from optax_ext.vectors import divide, dot, norm

_MAX_EVALUATIONS = 40


class MollerState(NamedTuple):
    damping: jax.Array  # λ, or zero at a fresh start.
    search: LineSearchState


def scale_by_moller_step(initial_damping: Scalar = 1e-4) -> optax.GradientTransformationExtraArgs:
    """Scales the updates `d` by `α = −g·d / (d·Hd + λ d·d)`, from one Hessian-vector product.

    The damping λ makes the denominator positive, and follows how well the parabola predicted the
    decrease. Unlike in the paper, the product is exact, a step that fails is retried at once, and
    the first λ is relative. It goes last in a chain, and needs `params` and `value_fn`.

    Args:
        initial_damping: The first λ, as a share of the curvature.

    References:
        Møller, A scaled conjugate gradient algorithm for fast supervised learning, 1993.
    """
    check_positive("initial_damping", initial_damping)
    return _Moller(initial_damping).transformation()


class _Attempt(NamedTuple):
    best: Trial
    damping: jax.Array
    evaluations: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Moller(Search):
    initial_damping: Scalar

    def start(self, params: PyTree) -> MollerState:
        search = initial_state(params)
        return MollerState(jnp.zeros_like(search.value), search)

    def with_one_more_evaluation(self, state: MollerState) -> MollerState:
        return state._replace(search=super().with_one_more_evaluation(state.search))

    def evaluation(self, state: MollerState, params: PyTree) -> tuple[jax.Array, PyTree] | None:
        return super().evaluation(state.search, params)

    def along(
        self, inputs: Inputs, direction: jax.Array, state: MollerState
    ) -> tuple[jax.Array, MollerState]:
        # Along the unit direction no inner product is squared, which would overflow.
        line = Line(inputs, direction, state.search)
        length = norm(line.direction)
        unit, fall = divide(line.direction, length), divide(-line.origin.slope, length)
        curvature = dot(unit, hessian_product(line.loss, line.params)(unit))
        curvature = jnp.where(jnp.isfinite(curvature), curvature, 0)

        def attempt(search: _Attempt) -> _Attempt:
            damped = curvature + search.damping
            distance = fall / damped
            trial = line.at(distance / length)
            agreement = jnp.nan_to_num(line.decrease(trial) / (distance * fall / 2), nan=-1)
            raised = search.damping + damped * jnp.minimum(1 - agreement, 100)
            damping = jnp.where(agreement < 0.25, raised, search.damping)
            damping = jnp.where(agreement >= 0.75, search.damping / 4, damping)
            return _Attempt(
                optax.tree.where(agreement > 0, trial, line.origin), damping, search.evaluations + 1
            )

        def goes_on(search: _Attempt) -> jax.Array:
            has_budget = line.is_searchable & (search.evaluations < _MAX_EVALUATIONS)
            return has_budget & (search.best.step_size == 0)

        if_flat = fall / first_step_size(unit, fall, line.origin.value)
        first = jnp.where(curvature != 0, self.initial_damping * jnp.abs(curvature), if_flat)
        damping = jnp.where(state.damping > 0, state.damping, first.astype(line.dtype))
        damping = jnp.where(curvature + damping > 0, damping, -2 * curvature)
        search = jax.lax.while_loop(goes_on, attempt, _Attempt(line.origin, damping, jnp.int32(0)))

        updates, record = line.take(search.best, search.evaluations)
        damping = jnp.where(record.accepted & jnp.isfinite(search.damping), search.damping, 0)
        return updates, MollerState(jnp.where(line.is_searchable, damping, state.damping), record)
