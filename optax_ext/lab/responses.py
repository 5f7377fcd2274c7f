"""How a rule answers a gradient signal."""

import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib import pyplot as plt
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from optax_ext.checks import PyTree
from optax_ext.compiling import run_compiled
from optax_ext.lab.colors import colors
from optax_ext.lab.figures import Optimizers, add_legend, check_named
from optax_ext.lab.signals import SIGNALS, as_signal
from optax_ext.link import Method, as_method
from optax_ext.training.problem import training_step


def record_response(signal: str | ArrayLike, optimizer: optax.GradientTransformation) -> np.ndarray:
    """Minus the updates of a rule whose gradient at step `t` is `signal[t]`.

    The weight is held at zero. A rule that looks ahead by `f γ v`, as `nesterov` does, reads the
    signal at `t + f γ v`: interpolated, and zero beyond its ends.

    Args:
        signal: A name in `SIGNALS`, or one gradient for each step.
        optimizer: Any Optax transformation that needs only gradients.

    Example:
        >>> import optax_ext as ox
        >>> from optax_ext import lab
        >>> lab.record_response([1, 0, 0], ox.momentum(1.0, 0.5)).tolist()
        [1.0, 0.5, 0.25]
    """
    return np.asarray(
        run_compiled(functools.partial(_respond, as_method(optimizer)), as_signal(signal))
    )


def plot_responses(optimizers: Optimizers, signals: Mapping[str, ArrayLike] = SIGNALS) -> Figure:
    """Draws each signal in grey, with every optimizer's `record_response` over it.

    Args:
        optimizers: Optax transformations by name.
        signals: Gradient signals by name. Each gets a panel.
    """
    check_named("optimizers", optimizers, "optax.adam(0.25)")
    check_named("signals", signals, "[1.0, 0.0, 0.0]")
    responses = [
        {name: record_response(signal, optimizer) for name, optimizer in optimizers.items()}
        for signal in signals.values()
    ]

    widths = np.linspace(2, 1, len(optimizers))  # So that no line hides an equal one below it.
    rows, columns = math.ceil(len(signals) / 2), min(len(signals), 2)
    figure = plt.figure(figsize=(10, 0.8 + 2.2 * rows), layout="constrained")
    for index, (title, signal) in enumerate(signals.items()):
        axes = figure.add_subplot(rows, columns, index + 1, title=title)
        axes.set(xlabel="step", ylabel="gradient, −update")
        gradients = as_signal(signal)
        axes.fill_between(range(gradients.size), gradients, color="0.84", label="gradient")
        for (name, color), width in zip(colors(optimizers).items(), widths, strict=True):
            axes.plot(responses[index][name], color=color, linewidth=width, label=name)
    add_legend(figure, axes)
    return figure


def _respond(method: Method, signal: jax.Array) -> jax.Array:
    times, weight = jnp.arange(signal.size, dtype=signal.dtype), jnp.zeros((), signal.dtype)

    def step(state: PyTree, t: jax.Array) -> tuple[PyTree, jax.Array]:
        def loss(w: jax.Array) -> jax.Array:
            # A rule looks ahead to `w = −f γ v`, so the slope there is the signal at `t − w`.
            return w * jax.lax.stop_gradient(jnp.interp(t - w, times, signal, left=0, right=0))

        moved = training_step(method, loss, weight, state, *jax.value_and_grad(loss)(weight))
        return moved.state, -moved.params

    return jax.lax.scan(step, method.init(weight), times)[1]
