"""The loss along a direction, and the state that every search keeps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree
from optax_ext.curvature.derivatives import value_and_grad
from optax_ext.link import Inputs
from optax_ext.vectors import all_finite, divide, dot, flatten, norm, unflatten, working_dtype

# Values within this many roundings of each other cannot be told apart, so slopes judge the step.
# A loss with more weights has more terms to round.
_LEAST_BLUR, _MOST_BLUR = 4, 64
# Slopes are noisy too, and would keep the weights wandering at a minimum. So they may judge only so
# many steps, and a measured decrease earns steps back. More weights take longer to cross a plateau.
_FEWEST_BLURRED, _MOST_BLURRED = 20, 500
_SHORT_SEARCH = 4  # Evaluations. A longer search counts as several such steps.


class LineSearchState(NamedTuple):
    """A record of the last search."""

    value: jax.Array  # The loss at the new weights, on the batch of that search.
    grad: PyTree  # Its gradient, or None for a search that takes none.
    step_size: jax.Array  # The multiple of the direction that was taken.
    accepted: jax.Array  # False if the weights were left as they were.
    evaluations: jax.Array  # Of the loss, in the last `update`.
    decrease: jax.Array  # How far the loss fell.
    blurred_steps: jax.Array


class Trial(NamedTuple):
    step_size: jax.Array
    value: jax.Array
    slope: jax.Array
    grad: jax.Array


def initial_state(params: PyTree, with_grad: bool = True) -> LineSearchState:
    dtype = working_dtype(params)
    return LineSearchState(
        value=jnp.full((), jnp.inf, dtype),  # Optax's mark for a value that is not yet known.
        grad=optax.tree.zeros_like(params) if with_grad else None,
        step_size=jnp.zeros((), dtype),
        accepted=jnp.ones((), bool),
        evaluations=jnp.zeros((), jnp.int32),
        decrease=jnp.zeros((), dtype),
        blurred_steps=jnp.zeros((), jnp.int32),
    )


def first_step_size(direction: jax.Array, slope: jax.Array, value: jax.Array | None) -> jax.Array:
    """A guess for a direction that has no natural length. It ignores the units of the loss.

    It is the minimum of the parabola that falls to zero, and at most a step of length one.
    """
    unit = divide(jnp.ones_like(slope), norm(direction))
    if value is None:
        return unit
    to_zero = jnp.abs(divide(2 * value.astype(slope.dtype), slope))
    return jnp.where(to_zero > 0, jnp.minimum(to_zero, unit), unit)


class Line:
    """The loss along the incoming updates. If they point uphill, the line runs the other way."""

    def __init__(self, inputs: Inputs, state: LineSearchState) -> None:
        self._own_evaluations = int(not inputs.is_complete)
        inputs = inputs.completed()
        self.loss, self.params, self._state = inputs.loss, inputs.params, state
        self.dtype = working_dtype(self.params)
        direction, grad = flatten(inputs.updates, self.dtype), flatten(inputs.grad, self.dtype)
        slope, value = dot(grad, direction), inputs.value.astype(self.dtype)
        self._sign = jnp.where(slope > 0, -1, 1).astype(self.dtype)
        self.direction = self._sign * direction
        self.origin = Trial(jnp.zeros_like(value), value, -jnp.abs(slope), grad)
        self.is_searchable = all_finite((value, slope)) & jnp.any(direction != 0)

        value_dtype = jax.eval_shape(self.loss, self.params).dtype
        epsilon = max(float(jnp.finfo(dtype).eps) for dtype in (value_dtype, self.dtype))
        self._rounding = (
            min(max(_LEAST_BLUR, direction.size), _MOST_BLUR) * epsilon * jnp.abs(value)
        )
        self._allowed = min(max(_FEWEST_BLURRED, 8 * direction.size), _MOST_BLURRED)
        self.blur = jnp.where(state.blurred_steps < self._allowed, self._rounding, -1)

    def at(self, step_size: jax.Array) -> Trial:
        """One evaluation. Where anything is not finite, the value is infinite."""
        moved = optax.apply_updates(self.params, self._updates(step_size))
        value, grad = value_and_grad(self.loss, moved)
        value, grad = value.astype(self.dtype), flatten(grad, self.dtype)
        slope = dot(grad, self.direction)
        return Trial(step_size, jnp.where(all_finite((value, slope)), value, jnp.inf), slope, grad)

    def is_blurred(self, trial: Trial) -> jax.Array:
        return jnp.abs(trial.value - self.origin.value) <= self.blur

    def decrease(self, trial: Trial) -> jax.Array:
        """How far the loss has fallen: by the trapezoid rule where values cannot tell."""
        by_slopes = -trial.step_size * (self.origin.slope + trial.slope) / 2
        return jnp.where(self.is_blurred(trial), by_slopes, self.origin.value - trial.value)

    def take(self, best: Trial, evaluations: jax.Array) -> tuple[PyTree, LineSearchState]:
        """The updates that lead to `best`, which is the origin if the search failed."""
        updates, old = self._updates(best.step_size), self._state
        moved = flatten(optax.apply_updates(self.params, updates))
        accepted = (best.step_size > 0) & all_finite(moved) & jnp.any(moved != flatten(self.params))
        best = optax.tree.where(accepted, best, self.origin)
        earned = jnp.nan_to_num((self.origin.value - best.value) / (2 * self._rounding))
        # Noise far above the blur makes each search shrink until nothing changes, at great cost.
        cost = jnp.clip(evaluations - _SHORT_SEARCH, 1, self._allowed // _FEWEST_BLURRED)
        spent = old.blurred_steps + cost * (accepted & self.is_blurred(best))
        is_finite = all_finite((best.value, best.grad))
        return jax.tree.map(lambda leaf: jnp.where(accepted, leaf, 0), updates), LineSearchState(
            value=jnp.where(is_finite, best.value, old.value),
            grad=optax.tree.where(is_finite, unflatten(best.grad, self.params), old.grad),
            step_size=self._sign * best.step_size,
            accepted=accepted,
            evaluations=evaluations + self._own_evaluations,
            decrease=jnp.select([accepted, ~is_finite], [self.decrease(best), old.decrease]),
            blurred_steps=jnp.maximum(
                0, spent - jnp.clip(earned, 0, _MOST_BLURRED).astype(jnp.int32)
            ),
        )

    def _updates(self, step_size: jax.Array) -> PyTree:
        return unflatten(step_size * self.direction, self.params)


def last_search(state: PyTree) -> Any:
    """The state of a chain's last link: ours or Optax's line search, if the chain ends in one."""
    while type(state) is tuple and state:
        state = state[-1]
    return getattr(state, "search", state)
