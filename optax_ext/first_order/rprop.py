"""Resilient backpropagation."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import Scalar, check_choice
from optax_ext.first_order.cpu_speed import written_after
from optax_ext.first_order.rates import Result, Step, adapted, no_sign, per_weight, sign
from optax_ext.first_order.rule import Rate, rule

_VARIANTS = ("irprop-", "irprop+", "rprop-", "rprop+")


@rule
def scale_by_rprop(
    learning_rate: Rate,
    eta_minus: Scalar = 0.5,
    eta_plus: Scalar = 1.2,
    min_step_size: Scalar = 1e-6,
    max_step_size: Scalar = 50.0,
    variant: str = "irprop-",
) -> optax.GradientTransformation:
    """The step of `rprop`, pointing uphill."""
    check_choice("variant", variant, _VARIANTS)

    undoes, compares_losses = variant.endswith("+"), variant == "irprop+"

    def leaf_rule(step: Step, g: jax.Array, gain: jax.Array, memory: Any) -> Result:
        old_sign, last_step = memory
        agreement = sign(g) * old_sign
        gain = step.bounded(adapted(gain, agreement, eta_plus, eta_minus))
        new_sign = sign(g) if variant == "rprop-" else jnp.where(agreement < 0, 0, sign(g))
        if not undoes:
            new_sign = written_after(gain, new_sign)
            return new_sign * gain * step.rate, gain, (new_sign, None)
        undone = jnp.where(step.has_loss_risen | (not compares_losses), -last_step, 0)
        direction = jnp.where(agreement < 0, undone, sign(g) * gain * step.rate)
        return direction, gain, (written_after(direction, new_sign), direction)

    def empty(leaf: jax.Array) -> Any:
        return no_sign(leaf), jnp.zeros_like(leaf) if undoes else None

    return per_weight(
        leaf_rule, empty, learning_rate, min_step_size, max_step_size, compares_losses
    )


@rule
def rprop(
    learning_rate: Rate,
    eta_minus: Scalar = 0.5,
    eta_plus: Scalar = 1.2,
    min_step_size: Scalar = 1e-6,
    max_step_size: Scalar = 50.0,
    variant: str = "irprop-",
) -> optax.GradientTransformation:
    """`w −= sign(g) · rate`, with a rate per weight that grows while the sign holds.

    It needs the full batch, as the signs of a mini-batch's gradient are too noisy.

    Args:
        learning_rate: The first rate. A schedule multiplies the rates as they adapt.
        eta_minus: The factor for a rate when the sign flips.
        eta_plus: The factor when it holds.
        min_step_size: The floor of the rates.
        max_step_size: Their ceiling.
        variant: What a weight does on a flip. `"irprop-"` rests for a step; `"rprop+"` undoes its
            last step; `"irprop+"` undoes it if the loss rose, and needs `value`. These three skip
            the next comparison. `"rprop-"` just goes on.

    Example:
        >>> import optax_ext as ox
        >>> print(f"{ox.minimize(lambda x: abs(x - 3), 0.0, ox.rprop(0.1)).params:.3f}")
        3.000

    References:
        Riedmiller and Braun, A direct adaptive method for faster backpropagation learning, 1993.
        Igel and Hüsken, Improving the Rprop learning algorithm, 2000.
    """
    return optax.chain(
        scale_by_rprop(learning_rate, eta_minus, eta_plus, min_step_size, max_step_size, variant),
        optax.scale(-1),
    )
