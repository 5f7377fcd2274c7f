"""Momentum, plain and with a look-ahead."""

import dataclasses
import functools
from collections.abc import Sequence
from itertools import starmap
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext.checks import PyTree, Scalar, check_non_negative, check_positive, check_range
from optax_ext.curvature.derivatives import value_and_grad
from optax_ext.first_order.rule import (
    Rate,
    checked,
    is_placeholder,
    rate_at,
    rule,
    traceable,
    traced_rate,
    widened,
)
from optax_ext.link import Inputs, Link
from optax_ext.vectors import flatten, largest, projection, working_dtype


@rule
def momentum(learning_rate: Rate, momentum: Scalar = 0.9) -> optax.GradientTransformation:
    """`v = γ v + η g`, `w −= v`.

    The rate η is inside the sum, so under a schedule this differs from `optax.sgd(η, γ)`. The form
    `v = γ v + (1 − γ) g` is `optax.ema(γ, debias=False)`.

    Example:
        >>> import optax_ext as ox
        >>> optimizer = ox.momentum(0.1)
        >>> state = optimizer.init(0.0)
        >>> for gradient in [1.0, 1.0, 0.0]:
        ...     update, state = optimizer.update(gradient, state)
        ...     print(f"{update:.3f}")
        -0.100
        -0.190
        -0.171

    References:
        Polyak, Some methods of speeding up the convergence of iteration methods, 1964.
    """
    return optax.chain(optax.scale_by_learning_rate(learning_rate), optax.trace(momentum))


@checked
def nesterov(
    learning_rate: Rate,
    momentum: Scalar = 0.9,
    points: Sequence[float] = (1.0,),
    weights: Sequence[float] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`v = γ v + η Σ c_k ∇f(w − f_k γ v)`, `w −= v`: momentum with gradients taken ahead.

    `update` needs `params` and `value_fn`. What earlier links do to the gradient at `w`, such as
    scaling it down or freezing a leaf, is done to the gradient ahead as well.

    Args:
        learning_rate: η, a number or a schedule.
        momentum: γ.
        points: The shares `f_k` of the coming momentum step at which to look. Several smooth a
            noisy loss: try `(1/3, 2/3, 1)`, `(1/4, 1/2, 3/4, 1)`, or `(1/2, 3/4, 1)` with
            `weights=(1, 2, 4)`.
        weights: The `c_k`, which are scaled to sum to one. Equal by default.

    Example:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> optimizer = ox.nesterov(0.1)
        >>> w, state = 1.0, optimizer.init(1.0)
        >>> for _ in range(3):
        ...     update, state = optimizer.update(2 * w, state, w, value_fn=jnp.square)
        ...     w += update
        ...     print(f"{w:.3f}")
        0.800
        0.496
        0.178

    References:
        Sutskever, Martens, Dahl and Hinton, On the importance of initialization and momentum in
        deep learning, 2013.
    """
    if np.ndim(points) != 1 or not len(points):
        raise ValueError(f"`points` must list at least one number, such as (1.0,), not {points}.")
    weights = [1.0] * len(points) if weights is None else weights
    if np.shape(weights) != np.shape(points):
        raise ValueError(f"`weights` needs a number for each of the {len(points)} `points`.")
    for point, weight in zip(points, weights, strict=True):
        check_range("points", point, -np.inf, np.inf, "()")
        check_non_negative("weights", weight)
    check_positive("sum(weights)", sum(weights))
    looks = tuple((float(f), float(c / sum(weights))) for f, c in zip(points, weights, strict=True))
    return _Nesterov(traceable(learning_rate), momentum, looks).transformation()


class NesterovState(NamedTuple):
    steps: jax.Array | None  # Only under a schedule.
    velocity: PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Nesterov(Link):
    needs_gradient = False
    learning_rate: Rate
    momentum: Scalar
    looks: tuple[tuple[float, float], ...] = jax.tree.static()

    def traced(self) -> "_Nesterov":
        return dataclasses.replace(self, learning_rate=traced_rate(self.learning_rate))

    def init(self, params: PyTree) -> Any:
        return self.start(params) if is_placeholder(params) else super().init(params)

    def start(self, params: PyTree) -> NesterovState:
        steps = jnp.zeros((), jnp.int32) if callable(self.learning_rate) else None
        return NesterovState(steps, optax.tree.zeros_like(widened(params)))

    def apply(self, inputs: Inputs, state: NesterovState) -> tuple[PyTree, NesterovState]:
        coasting = optax.tree.scale(self.momentum, state.velocity)

        def weighted_gradient(share: float, weight: float) -> PyTree:
            ahead = optax.apply_updates(inputs.params, optax.tree.scale(-share, coasting))
            return optax.tree.scale(weight, widened(value_and_grad(inputs.loss, ahead)[1]))

        gradient = functools.reduce(optax.tree.add, starmap(weighted_gradient, self.looks))
        if inputs.shaped is not None:
            gradient = _shaped_alike(gradient, inputs.completed())
        rate = rate_at(self.learning_rate, state.steps)
        velocity = optax.tree.cast_like(
            optax.tree.add_scale(coasting, rate, gradient), state.velocity
        )
        updates = optax.tree.cast_like(optax.tree.scale(-1, velocity), inputs.params)
        return updates, NesterovState(jax.tree.map(optax.safe_increment, state.steps), velocity)


def _shaped_alike(ahead: PyTree, inputs: Inputs) -> PyTree:
    """Reads the updates as a multiple of the gradient plus a rest, and swaps in `ahead`."""
    updates, grad = widened(inputs.updates), widened(inputs.grad)

    def masked(free: PyTree, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda is_free, leaf: jnp.where(is_free, leaf, 0), free, tree)

    def if_shaped() -> tuple[jax.Array, PyTree]:
        free = inputs.free_leaves()
        pair = flatten(updates), flatten(masked(free, grad))
        is_finite = jnp.isfinite(pair[0] - pair[1])  # One weight's NaN must not reach the others.
        return projection(*(jnp.where(is_finite, vector, 0) for vector in pair)), free

    def if_not() -> tuple[jax.Array, PyTree]:
        return jnp.ones((), working_dtype((updates, grad))), jax.tree.map(lambda _: True, grad)

    is_shaped = largest(optax.tree.sub(updates, grad)) != 0
    multiple, free = jax.lax.cond(is_shaped, if_shaped, if_not)
    grad, ahead = masked(free, grad), masked(free, ahead)
    return jax.tree.map(lambda u, g, a: u - multiple * g + multiple * a, updates, grad, ahead)
