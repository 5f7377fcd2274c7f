"""Bends a step so that the residuals, and not the weights, move along a straight line."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_ext.curvature.model import Assessment, Model
from optax_ext.curvature.system import RightHandSide, Solve
from optax_ext.vectors import norm

# A bend longer than this share of the velocity is past the reach of the series that it comes from.
# It is half of Transtrum and Sethna's α. Corrections measure the residuals, and reach further.
_MAX_BEND, _MAX_CORRECTED_BEND = 0.375, 1.0
_GOOD_GAIN = 0.95  # Of actual over predicted decrease.


class _Bending(NamedTuple):
    step: jax.Array  # The best so far.
    assessment: Assessment
    departure: jax.Array  # Of the residuals at `step` from the line.
    tries: jax.Array
    is_open: jax.Array


def bent_step(
    model: Model, solve: Solve, velocity: jax.Array, corrections: int | None
) -> tuple[jax.Array, Assessment]:
    """Solves the departure away: first as its series gives it, and then as it is measured."""
    linear, units = model.linear, jnp.sqrt(model.system.metric)
    slope, second_derivative = linear.push_twice(velocity)
    reach = (_MAX_BEND if corrections is None else _MAX_CORRECTED_BEND) * norm(units * velocity)

    def tried(step: jax.Array, departure: jax.Array) -> tuple[jax.Array, Assessment]:
        step -= solve(RightHandSide(departure))
        assessment = model.assess(step, velocity, slope)
        is_safe = norm(units * (step - velocity)) <= reach
        return step, assessment._replace(actual=jnp.where(is_safe, assessment.actual, -jnp.inf))

    if corrections is None:
        return tried(velocity, second_derivative / 2)

    def correct(best: _Bending) -> _Bending:
        step, new = tried(best.step, best.departure)
        is_better = new.actual > best.assessment.actual
        is_short_of_model = (new.actual < _GOOD_GAIN * new.predicted) & ~new.is_too_short
        return _Bending(
            step=jnp.where(is_better, step, best.step),
            assessment=new._replace(actual=jnp.fmax(new.actual, best.assessment.actual)),
            departure=linear.residuals_at(linear.moved(step)) - linear.residuals - slope,
            tries=best.tries + 1,
            is_open=is_better & is_short_of_model & (best.tries < corrections),
        )

    worst, yes = jnp.full((), -jnp.inf, linear.dtype), jnp.ones((), bool)
    start = _Bending(
        velocity, Assessment(worst, worst, yes), second_derivative / 2, jnp.int32(0), yes
    )
    return jax.lax.while_loop(lambda best: best.is_open, correct, start)[:2]
