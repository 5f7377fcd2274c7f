"""One rate for all weights, changed from step to step."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree, Scalar, check_non_negative, check_positive, checked_count
from optax_ext.first_order.rule import Rate, checked, is_placeholder, rate_at
from optax_ext.link import Inputs, Link
from optax_ext.vectors import working_dtype

_LEAST_GAIN, _MOST_GAIN = 1e-12, 1e12


class BoldDriverState(NamedTuple):
    gain: jax.Array
    dropped: jax.Array  # True if the last step raised the loss too far, and was not taken.


@checked
def scale_by_bold_driver(
    eta_minus: Scalar = 0.7, eta_plus: Scalar = 1.05, tolerated_rise: Scalar = 0.04
) -> optax.GradientTransformationExtraArgs:
    """Scales a step by the gain of `bold_driver`. It goes last in a chain, after the rate."""
    return _BoldDriver(eta_minus, eta_plus, tolerated_rise).transformation()


@checked
def bold_driver(
    learning_rate: Rate,
    eta_minus: Scalar = 0.7,
    eta_plus: Scalar = 1.05,
    tolerated_rise: Scalar = 0.04,
) -> optax.GradientTransformationExtraArgs:
    """`w −= rate · g`, where each step is tried, and the one rate adapts to the outcome.

    If the loss falls, the rate is multiplied by `eta_plus`. If it rises by more than the share
    `tolerated_rise`, the step is dropped and the rate is multiplied by `eta_minus`. The rate stays
    within a factor of 1e12 of `learning_rate`. `update` needs `params` and `value_fn`.

    Example:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> optimizer = ox.bold_driver(1.25)
        >>> w, state = 1.0, optimizer.init(1.0)
        >>> for _ in range(3):
        ...     update, state = optimizer.update(2 * w, state, w, value_fn=jnp.square)
        ...     w += update
        ...     print(f"{w:.3f}")
        1.000
        -0.750
        0.628

    References:
        Vogl, Mangis, Rigler, Zink and Alkon, Accelerating the convergence of the back-propagation
        method, 1988.
    """
    return optax.chain(
        optax.scale_by_learning_rate(learning_rate),
        scale_by_bold_driver(eta_minus, eta_plus, tolerated_rise),
    )


def pulsed(schedule: Rate, period: int, width: int = 1, factor: Scalar = 10.0) -> optax.Schedule:
    """A schedule times `factor` in the last `width` of every `period` steps, to leave plateaus.

    Example:
        >>> import optax_ext as ox
        >>> [float(ox.pulsed(0.5, period=3)(count)) for count in range(6)]
        [0.5, 0.5, 5.0, 0.5, 0.5, 5.0]
    """
    if not callable(schedule):
        check_non_negative("schedule", schedule)
    check_positive("factor", factor)
    if checked_count("period", period) <= checked_count("width", width):
        raise ValueError(
            f"`width` is {width}, but a pulse must be shorter than `period`, {period}."
        )

    def rate(count: Any) -> jax.Array:
        return rate_at(schedule, count) * jnp.where(count % period >= period - width, factor, 1.0)

    return rate


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _BoldDriver(Link):
    eta_minus: Scalar
    eta_plus: Scalar
    tolerated_rise: Scalar

    def init(self, params: PyTree) -> Any:
        return self.start(params) if is_placeholder(params) else super().init(params)

    def start(self, params: PyTree) -> BoldDriverState:
        return BoldDriverState(jnp.ones((), working_dtype(params)), jnp.zeros((), bool))

    def apply(self, inputs: Inputs, state: BoldDriverState) -> tuple[PyTree, BoldDriverState]:
        value = inputs.loss(inputs.params) if inputs.value is None else inputs.value
        step = optax.tree.cast_like(optax.tree.scale(state.gain, inputs.updates), inputs.params)
        trial = inputs.loss(optax.apply_updates(inputs.params, step))
        is_kept = jnp.isfinite(trial) & (trial <= value + self.tolerated_rise * jnp.abs(value))
        factor = jnp.where(is_kept, jnp.where(trial < value, self.eta_plus, 1.0), self.eta_minus)
        # A batch that is bad already says nothing about the rate.
        factor = jnp.where(jnp.isfinite(value), factor, 1.0)
        gain = jnp.clip(state.gain * factor, _LEAST_GAIN, _MOST_GAIN).astype(state.gain.dtype)
        return jax.tree.map(lambda leaf: jnp.where(is_kept, leaf, 0), step), BoldDriverState(
            gain, ~is_kept
        )
