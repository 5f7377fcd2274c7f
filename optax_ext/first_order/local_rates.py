"""Gradient descent with a rate for each weight, which grows while the gradient keeps its sign.

`min_step_size` and `max_step_size` bound the rates; by default at 1e-6 and 1e3 times the learning
rate. A schedule multiplies the rates as they adapt.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import Scalar, check_range, checked_count
from optax_ext.first_order.cpu_speed import written_after
from optax_ext.first_order.rates import Result, Step, adapted, no_sign, per_weight, sign
from optax_ext.first_order.rule import Rate, rule
from optax_ext.vectors import divide

_UNDONE = 2  # In place of a sign, after a step that undid the one before.


class _Streak(NamedTuple):
    """What `sign_streak` remembers of a weight. The state holds both in one byte."""

    length: jax.Array  # Agreements count up, and flips down.
    last_sign: jax.Array

    @staticmethod
    def unpacked(byte: jax.Array) -> "_Streak":
        return _Streak(byte >> 2, (byte & 3) - 1)

    def packed(self) -> jax.Array:
        return 4 * self.length + self.last_sign + 1


@rule
def scale_by_sign_streak(
    learning_rate: Rate,
    patience: int = 2,
    eta_minus: Scalar = 0.5,
    eta_plus: Scalar = 1.05,
    min_step_size: Scalar | None = None,
    max_step_size: Scalar | None = None,
) -> optax.GradientTransformation:
    """The step of `sign_streak`, pointing uphill."""
    check_range("patience", patience, 1, 30, "[]")
    needed = jnp.asarray(checked_count("patience", patience), jnp.int8)

    def leaf_rule(step: Step, g: jax.Array, gain: jax.Array, memory: jax.Array) -> Result:
        old = _Streak.unpacked(memory)
        agreement = sign(g) * old.last_sign
        length = jnp.where(old.length * agreement > 0, old.length, 0) + agreement
        streak = _Streak(jnp.clip(length, -needed, needed), sign(g))
        verdict = jnp.where(jnp.abs(streak.length) == needed, streak.length, 0)
        gain = step.bounded(adapted(gain, verdict, eta_plus, eta_minus))
        return step.rate * gain * g, gain, written_after(gain, streak.packed())

    def empty(leaf: jax.Array) -> jax.Array:
        return _Streak(no_sign(leaf), no_sign(leaf)).packed()

    return per_weight(leaf_rule, empty, learning_rate, min_step_size, max_step_size)


@rule
def sign_streak(
    learning_rate: Rate,
    patience: int = 2,
    eta_minus: Scalar = 0.5,
    eta_plus: Scalar = 1.05,
    min_step_size: Scalar | None = None,
    max_step_size: Scalar | None = None,
) -> optax.GradientTransformation:
    """`w −= rate · g`, with a rate per weight that follows streaks of signs.

    A rate is multiplied by `eta_plus` while the last `patience` comparisons all kept the sign, and
    by `eta_minus` while they all flipped it. A zero gradient ends a streak.

    Example:
        >>> import optax_ext as ox
        >>> optimizer = ox.sign_streak(1.0)
        >>> state = optimizer.init(0.0)
        >>> for gradient in [1.0, 1.0, 1.0]:
        ...     update, state = optimizer.update(gradient, state)
        ...     print(f"{update:.3f}")
        -1.000
        -1.000
        -1.050

    References:
        Jacobs, Increased rates of convergence through learning rate adaptation, 1988, for the
        heuristic. This rule is not in the paper.
    """
    return optax.chain(
        scale_by_sign_streak(
            learning_rate, patience, eta_minus, eta_plus, min_step_size, max_step_size
        ),
        optax.scale(-1),
    )


@rule
def scale_by_delta_bar_delta(
    learning_rate: Rate,
    kappa: Scalar | None = None,
    phi: Scalar = 0.2,
    theta: Scalar = 0.7,
    min_step_size: Scalar | None = None,
    max_step_size: Scalar | None = None,
) -> optax.GradientTransformation:
    """The step of `delta_bar_delta`, pointing uphill."""

    def leaf_rule(step: Step, g: jax.Array, gain: jax.Array, average: jax.Array) -> Result:
        agreement = jnp.where(average > 0, g, jnp.where(average < 0, -g, 0))
        raised = gain + (0.1 if kappa is None else divide(jnp.asarray(kappa), step.rate))
        gain = step.bounded(jnp.where(agreement > 0, raised, adapted(gain, agreement, 1, 1 - phi)))
        return step.rate * gain * g, gain, written_after(gain, theta * average + (1 - theta) * g)

    return per_weight(leaf_rule, jnp.zeros_like, learning_rate, min_step_size, max_step_size)


@rule
def delta_bar_delta(
    learning_rate: Rate,
    kappa: Scalar | None = None,
    phi: Scalar = 0.2,
    theta: Scalar = 0.7,
    min_step_size: Scalar | None = None,
    max_step_size: Scalar | None = None,
) -> optax.GradientTransformation:
    """`w −= rate · g`, with a rate per weight that grows by sums and shrinks by factors.

    `g` is compared with the moving average, of decay `theta`, of earlier gradients. The same sign
    adds `kappa` to the rate (by default a tenth of the learning rate), and the opposite sign
    multiplies it by `1 − phi`.

    Example:
        >>> import optax_ext as ox
        >>> optimizer = ox.delta_bar_delta(1.0)
        >>> state = optimizer.init(0.0)
        >>> for gradient in [1.0, 1.0, -1.0]:
        ...     update, state = optimizer.update(gradient, state)
        ...     print(f"{update:.3f}")
        -1.000
        -1.100
        0.880

    References:
        Jacobs, Increased rates of convergence through learning rate adaptation, 1988.
    """
    return optax.chain(
        scale_by_delta_bar_delta(learning_rate, kappa, phi, theta, min_step_size, max_step_size),
        optax.scale(-1),
    )


@rule
def scale_by_super_sab(
    learning_rate: Rate,
    momentum: Scalar = 0.9,
    eta_minus: Scalar = 0.5,
    eta_plus: Scalar = 1.05,
    min_step_size: Scalar | None = None,
    max_step_size: Scalar | None = None,
) -> optax.GradientTransformation:
    """The step of `super_sab`, pointing uphill."""

    def leaf_rule(step: Step, g: jax.Array, gain: jax.Array, memory: Any) -> Result:
        old_sign, last_step = memory
        has_undone = old_sign == _UNDONE
        agreement = jnp.where(has_undone, 0, sign(g) * old_sign)
        gain = step.bounded(adapted(gain, agreement, eta_plus, eta_minus))
        velocity = jnp.where(has_undone, 0, momentum * last_step) + step.rate * gain * g
        direction = jnp.where(agreement < 0, -last_step, velocity)
        new_sign = jnp.where(agreement < 0, _UNDONE, sign(g))
        return direction, gain, (written_after(direction, new_sign), direction)

    def empty(leaf: jax.Array) -> Any:
        return no_sign(leaf), jnp.zeros_like(leaf)

    return per_weight(leaf_rule, empty, learning_rate, min_step_size, max_step_size)


@rule
def super_sab(
    learning_rate: Rate,
    momentum: Scalar = 0.9,
    eta_minus: Scalar = 0.5,
    eta_plus: Scalar = 1.05,
    min_step_size: Scalar | None = None,
    max_step_size: Scalar | None = None,
) -> optax.GradientTransformation:
    """`v = γ v + rate · g`, `w −= v`, with a rate per weight, times `eta_plus` while signs hold.

    A flip undoes that weight's last step, multiplies its rate by `eta_minus`, clears its momentum
    and skips the next comparison.

    Example:
        >>> import optax_ext as ox
        >>> optimizer = ox.super_sab(1.0)
        >>> state = optimizer.init(0.0)
        >>> for gradient in [1.0, 1.0, -1.0]:
        ...     update, state = optimizer.update(gradient, state)
        ...     print(f"{update:.3f}")
        -1.000
        -1.950
        1.950

    References:
        Tollenaere, SuperSAB: fast adaptive back propagation with good scaling properties, 1990.
    """
    return optax.chain(
        scale_by_super_sab(
            learning_rate, momentum, eta_minus, eta_plus, min_step_size, max_step_size
        ),
        optax.scale(-1),
    )
