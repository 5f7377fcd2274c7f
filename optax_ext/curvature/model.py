"""The Gauss-Newton model of an objective around the present weights: `r·r + l2 w·w`."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_ext.checks import PyTree, Scalar
from optax_ext.curvature.active_set import step_in_box
from optax_ext.curvature.derivatives import value_and_grad
from optax_ext.curvature.jacobian import Linearization, linearized
from optax_ext.curvature.orthogonal import column_lengths, triangle_of
from optax_ext.curvature.systems import RightHandSide, Solve, Solver, orthogonal_system
from optax_ext.objectives.objective import BoundLoss
from optax_ext.vectors import (
    divide,
    dot,
    flatten,
    is_network,
    norm,
    projection,
    spacing,
    stepped,
    unflatten,
)

_MAX_QR_WEIGHTS = 256  # QR takes several times as long as `JᵀJ`.


class Assessment(NamedTuple):
    predicted: jax.Array  # Decrease of the loss.
    actual: jax.Array
    is_too_short: jax.Array  # The step changes the residuals less than rounding does.


class Model:
    """Says what a step should do to the loss, and measures what it does.

    `free` says for each leaf whether it may move; None frees all. `l2` replaces the objective's.
    With `is_exacting`, a formula's system is solved by QR, and the model is of the loss times
    `magnification²`.
    """

    def __init__(
        self,
        loss: BoundLoss,
        params: PyTree,
        solver: Solver,
        free: PyTree,
        l2: Scalar | None,
        is_exacting: bool = False,
    ) -> None:
        expansion = loss.objective.expansion(is_exacting)
        if expansion is not None:
            loss = dataclasses.replace(loss, objective=expansion)
        linear = linearized(loss, params, solver.jacobian, free)
        self.l2 = None if l2 is None else jnp.asarray(l2, linear.dtype)
        self.magnification: jax.Array | float = 1.0
        most_weights = min(_MAX_QR_WEIGHTS, solver.max_size, linear.residuals.size)
        is_exacting &= solver.sketch is None
        if is_exacting and linear.weights.size <= most_weights and not is_network(params):
            triangle = triangle_of(linear, params)
            if l2 is None and expansion is None:
                self.magnification = factor = _magnification(linear, triangle)
                linear, triangle = linear.magnified(factor), factor * triangle
            penalty = 0.0 if self.l2 is None else self.l2
            self.system = orthogonal_system(linear, triangle, penalty, solver.scaling)
        else:
            self.system = solver.system(linear, self.l2)
            if self.system.pull is not None:
                linear = linear.pulled_by(self.system.pull)
        self.linear, self.free, self.box = linear, linear.free, loss.box
        self.free_weights = self.free * linear.weights

        self._fit: _Squares | _Convex = _Squares(linear)
        if expansion is not None:

            def losses_at(params: PyTree) -> jax.Array:
                whole = loss.with_frozen(params)
                return loss.objective.example_losses(whole, loss.batch, loss.context)

            self._fit = _Convex(linear, losses_at)
        self.fit_value = self._fit.length**2
        self._epsilon = jnp.finfo(linear.dtype).eps
        length, ulps = self._fit.length, spacing(params)
        typical = length / linear.residuals.size**0.5
        # The rounding error of the residuals is about what rounding the weights does to them. To
        # that comes the error of the sums in `Jᵀr`, which would pass for a gradient at a minimum.
        sums_error = 2 * self._epsilon * length
        self._residual_error = jnp.hypot(self.system.typical_change(ulps), sums_error)
        self._loss_error = (
            self._residual_error * (2 * typical + self._residual_error) + self._epsilon * length**2
        )
        if self.l2 is not None:
            self._loss_error += self.l2 * dot(ulps, jnp.abs(linear.weights))

    def right_hand_side(self, updates: jax.Array | None, grad: jax.Array | None) -> RightHandSide:
        """Half of `updates`, as a multiple of the gradient plus a rest.

        Without `updates` it is half of the gradient. `grad` only saves computing that.
        """
        residuals = self.linear.residuals
        penalty = None if self.l2 is None else self.l2 * self.free_weights
        half = self.magnification**2 / 2
        known = None if grad is None else self.free * grad * half
        gradient = RightHandSide(residuals, penalty, known).whole(self.linear)
        if updates is None:
            return RightHandSide(residuals, penalty, gradient)

        total = updates * half
        multiple = jnp.where(jnp.all(total == gradient), 1, projection(total, gradient))
        rest = total - multiple * gradient
        # Little damping would blow up a rest that is only the rounding of the gradient.
        size = jnp.abs(multiple) * (jnp.sqrt(self.system.trace) * self._fit.length + norm(gradient))
        rest = jnp.where(norm(rest) <= 2 * self._epsilon * size, 0, rest)
        rest = rest if penalty is None else rest + multiple * penalty
        return RightHandSide(multiple * residuals, rest, total)

    def curvature_scale(self, rhs: RightHandSide) -> jax.Array:
        """The trace of `JᵀJ`, or more where the loss is nearly linear, as Huber's is far out."""
        return jnp.maximum(self.system.trace, self._fit.least_curvature(rhs))

    def solved(self, rhs: RightHandSide, damping: jax.Array) -> tuple[jax.Array, Solve]:
        """The damped step, and the solver that gave it."""
        if self.box is not None:
            return step_in_box(self.system, self.linear, self.box, rhs, damping)
        solve = self.system.factorise(damping)
        return -solve(rhs), solve

    def in_box(self, step: jax.Array) -> jax.Array:
        if self.box is None:
            return step
        params = self.linear.params
        return flatten(self.box.shortened(params, unflatten(step, params)))

    def assess(self, step: jax.Array, velocity: jax.Array, slope: jax.Array) -> Assessment:
        """Tries `step`, which starts out along `velocity`, with `slope = J velocity`."""
        linear = self.linear
        taken = stepped(linear.weights, step, linear.params) - linear.weights
        by_values, end_slope = self._fit.try_out(linear.moved(step), velocity)
        by_values += self._penalty_decrease(taken)
        predicted = _decrease(linear.residuals, slope) + self._penalty_decrease(velocity)
        change = self._fit.change(slope)
        if self.l2 is not None:
            change = jnp.hypot(change, jnp.sqrt(self.l2) * norm(velocity))
        is_too_short = change <= self._residual_error / 2

        def by_slopes() -> jax.Array:
            # The trapezoid rule stays accurate where the difference of the values is all rounding.
            decrease = -dot(linear.residuals, slope) - end_slope() / 2
            return jnp.where(is_too_short, 0, decrease + self._penalty_decrease(velocity))

        # That error is only an estimate: values that bear out the prediction are believed.
        is_within_rounding = (jnp.maximum(jnp.abs(by_values), predicted) <= self._loss_error) & (
            jnp.abs(by_values - predicted) > predicted / 2
        )
        actual = jax.lax.cond(is_within_rounding, by_slopes, lambda: by_values)
        has_moved = jnp.isfinite(taken).all() & jnp.any(taken != 0)
        return Assessment(predicted, jnp.where(has_moved, actual, 0), is_too_short)

    def _penalty_decrease(self, step: jax.Array) -> jax.Array | float:
        return 0.0 if self.l2 is None else self.l2 * _decrease(self.linear.weights, step)


def _magnification(linear: Linearization, triangle: jax.Array) -> jax.Array:
    """A power of two that keeps the squares of tiny residuals from underflowing, or else one.

    It has only four values, because each change puts the stored damping out of scale.
    """
    lengths, bits = column_lengths(triangle), jnp.finfo(linear.dtype).maxexp // 7
    size = jnp.max(lengths * jnp.abs(linear.weights)) + jnp.max(jnp.abs(linear.residuals))
    factor = jnp.ones((), linear.dtype)
    for stage in (1, 2, 3):
        is_tiny = size < 2.0 ** (-bits * (stage + 1))
        has_room = jnp.max(lengths) < 2.0 ** (bits * (3 - stage) + 2)
        factor = jnp.where(is_tiny & has_room, 2.0 ** (bits * stage), factor)
    return factor


# How far the loss falls at the moved weights, and a function that gives its slope there.
_Trial = tuple[jax.Array, Callable[[], jax.Array]]


class _Squares:
    """The part of the loss that fits the data, where it is `r·r`."""

    def __init__(self, linear: Linearization) -> None:
        self._linear, self.length = linear, norm(linear.residuals)

    def try_out(self, moved: PyTree, velocity: jax.Array) -> _Trial:
        old, new = self._linear.residuals, self._linear.residuals_at(moved)
        return _decrease(old, new - old), lambda: 2 * dot(new, self._linear.push(velocity, moved))

    def change(self, slope: jax.Array) -> jax.Array:
        return norm(slope)

    def least_curvature(self, rhs: RightHandSide) -> float:
        return 0.0


class _Convex:
    """The part of the loss that fits the data, where `r·r` matches only its slope and curvature.

    Where the loss has no curvature, `r` is huge and `J` tiny, so sizes come from the loss itself.
    """

    def __init__(self, linear: Linearization, losses_at: Callable[[PyTree], jax.Array]) -> None:
        self._linear, self._losses = linear, losses_at(linear.params)
        self._losses_at = losses_at
        self.length = jnp.sqrt(jnp.mean(jnp.abs(self._losses))).astype(linear.dtype)

    def try_out(self, moved: PyTree, velocity: jax.Array) -> _Trial:
        def slope() -> jax.Array:
            _, grad = value_and_grad(lambda params: jnp.mean(self._losses_at(params)), moved)
            return dot(flatten(grad), velocity)

        return jnp.mean(self._losses - self._losses_at(moved)).astype(velocity.dtype), slope

    def change(self, slope: jax.Array) -> jax.Array:
        by_gradient = divide(jnp.abs(dot(self._linear.residuals, slope)), self.length)
        return jnp.maximum(norm(slope), by_gradient)

    def least_curvature(self, rhs: RightHandSide) -> jax.Array:
        return divide(norm(rhs.whole(self._linear)), self.length) ** 2


def _decrease(vector: jax.Array, change: jax.Array) -> jax.Array:
    """Of a vector's square. A difference of two sums would lose the small ones near a minimum."""
    return -dot(change, 2 * vector + change)
