"""The Gauss-Newton model of `r·r + l2 w·w` around the present weights."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree
from optax_ext.curvature.linearization import Linearization
from optax_ext.curvature.systems import RightHandSide, System
from optax_ext.objectives.term import Term
from optax_ext.vectors import divide, dot, flatten, norm, spacing, unflatten


class Assessment(NamedTuple):
    predicted_decrease: jax.Array
    actual_decrease: jax.Array
    is_too_short: jax.Array  # The step changes the residuals less than rounding does.


class Model:
    """Says what a step should do to the loss, and measures what it does."""

    def __init__(self, linear: Linearization, system: System, l2: jax.Array | None) -> None:
        self.linear, self.system, self.l2 = linear, system, l2
        self._epsilon = jnp.finfo(linear.dtype).eps
        length, ulps = norm(linear.residuals), spacing(linear.params)
        typical = length / linear.residuals.size**0.5
        # The rounding error of the residuals is about what rounding the weights does to them.
        self._blur = jnp.hypot(system.typical_change(ulps), self._epsilon * typical)
        self._loss_blur = self._blur * (2 * typical + self._blur) + self._epsilon * length**2
        if l2 is not None:
            self._loss_blur += l2 * dot(ulps, jnp.abs(linear.weights))

    def gradient(self, updates: PyTree) -> RightHandSide:
        """Half of `updates`, which must be the loss's own gradient."""
        penalty = None if self.l2 is None else self.l2 * self.linear.weights
        total = flatten(updates, self.linear.dtype) / 2
        return RightHandSide(self.linear.residuals, penalty, total)

    def project(self, updates: PyTree) -> RightHandSide:
        """Half of any `updates`, as a multiple of the gradient plus a rest."""
        residuals, total = self.linear.residuals, flatten(updates, self.linear.dtype) / 2
        free = jax.tree.map(lambda leaf, u: leaf * _is_free(u), self.linear.params, updates)
        penalty = (0 if self.l2 is None else self.l2) * flatten(free)
        gradient = self.linear.pull(residuals) + penalty
        length = norm(gradient)
        multiple = divide(dot(total, divide(gradient, length)), length)
        rest = total - multiple * gradient
        # Little damping would blow up a rest that is only the rounding of the gradient.
        size = jnp.abs(multiple) * (jnp.sqrt(self.system.trace) * norm(residuals) + length)
        rest = jnp.where(norm(rest) <= 2 * self._epsilon * size, 0, rest)
        return RightHandSide(multiple * residuals, multiple * penalty + rest, total)

    def assess(self, step: jax.Array, velocity: jax.Array, slope: jax.Array) -> Assessment:
        """Tries `step`, which starts out along `velocity`, with `slope = J velocity`."""
        linear = self.linear
        moved = optax.apply_updates(linear.params, unflatten(step, linear.params))
        taken, residuals = flatten(moved) - linear.weights, linear.residuals_at(moved)
        predicted = self._decrease(velocity, slope)
        by_values = self._decrease(taken, residuals - linear.residuals)
        change = norm(slope)
        if self.l2 is not None:
            change = jnp.hypot(change, jnp.sqrt(self.l2) * norm(velocity))
        is_too_short = change <= self._blur / 2

        def by_slopes() -> jax.Array:
            # The trapezoid rule stays accurate where the difference of the values is all rounding.
            decrease = -dot(linear.residuals, slope) - dot(residuals, linear.push(velocity, moved))
            return jnp.where(is_too_short, 0, decrease + self._decrease(velocity, 0 * slope))

        # The blur is only an estimate: values that bear out the prediction are believed anyway.
        is_blurred = (jnp.maximum(jnp.abs(by_values), predicted) <= self._loss_blur) & (
            jnp.abs(by_values - predicted) > predicted / 2
        )
        actual = jax.lax.cond(is_blurred, by_slopes, lambda: by_values)
        has_moved = jnp.isfinite(taken).all() & jnp.any(taken != 0)
        return Assessment(predicted, jnp.where(has_moved, actual, 0), is_too_short)

    def _decrease(self, step: jax.Array, change: jax.Array) -> jax.Array:
        """How far the loss falls if the weights move by `step` and the residuals by `change`."""
        # Not a difference of two sums, which would lose the small decreases near a minimum.
        decrease = -dot(change, 2 * self.linear.residuals + change)
        if self.l2 is None:
            return decrease
        return decrease - self.l2 * dot(step, 2 * self.linear.weights + step)


def without_frozen(terms: Iterable[Term], updates: PyTree) -> list[Term]:
    """The same terms, with no derivative for the leaves whose `updates` are all zero."""

    def hold(leaf: jax.Array, update: jax.Array) -> jax.Array:
        still = jax.lax.stop_gradient(leaf)
        # A multiple, not a `where`, so that the gradient of a dense layer stays an outer product.
        return still + _is_free(update) * (leaf - still)

    def held(term: Term) -> Term:
        def example_residuals(params: PyTree, example: PyTree) -> jax.Array:
            return term.example_residuals(jax.tree.map(hold, params, updates), example)

        return dataclasses.replace(term, example_residuals=example_residuals)

    return [held(term) for term in terms]


def _is_free(update: jax.Array) -> jax.Array:
    return jnp.any(update != 0).astype(update.dtype)
