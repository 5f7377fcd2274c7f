"""Every step of an optimizer, with no stop rule."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import ArrayLike

from optax_ext.checks import PyTree, checked_count, checked_weights
from optax_ext.compiling import run_compiled
from optax_ext.data import checked_data
from optax_ext.lab.landscapes import Landscape, as_loss
from optax_ext.link import as_method
from optax_ext.objectives.objective import as_objective
from optax_ext.training.problem import training_step

START, STEPS = (-2.8, -2.5), 125


class Path(NamedTuple):
    """The start and each step after it, along the leading axis."""

    params: PyTree
    """The weights. On a landscape, one row `[x, y]` for each step."""
    value: np.ndarray
    """Their losses."""


def record_path(
    landscape: Landscape,
    optimizer: optax.GradientTransformation,
    *,
    start: ArrayLike = START,
    steps: int = STEPS,
) -> Path:
    """The way that an optimizer takes over a landscape.

    Args:
        landscape: A name in `LANDSCAPES`, any function `f(x, y)` written with JAX, or, as
            Levenberg-Marquardt needs, a `least_squares` objective of the point `[x, y]`.
        optimizer: Any Optax transformation.
        start: The first `(x, y)`.
        steps: The number of steps. All are taken, even at a minimum.

    Example:
        >>> import optax
        >>> from optax_ext import lab
        >>> lab.record_path("bowl", optax.sgd(0.25), start=(2, 0), steps=3).value.tolist()
        [4.0, 1.0, 0.25, 0.0625]
    """
    if np.shape(start) != (2,) or not np.isfinite(np.asarray(start)).all():
        raise ValueError(f"`start` must be two finite numbers, `(x, y)`, but it is {start!r}.")
    return record_training(as_loss(landscape), jnp.asarray(start, float), optimizer, steps=steps)


def record_training(
    loss: Callable[..., jax.Array],
    params: PyTree,
    optimizer: optax.GradientTransformation,
    *,
    batch: PyTree = None,
    steps: int = STEPS,
) -> Path:
    """`record_path` for any loss and weights, as `minimize` takes them. It keeps every step's."""
    objective, method, steps = (
        as_objective(loss),
        as_method(optimizer),
        checked_count("steps", steps),
    )

    def record(params: PyTree, batch: PyTree) -> Path:
        def step(carry: tuple[PyTree, PyTree], _: None) -> tuple[tuple[PyTree, PyTree], Path]:
            params, state = carry
            value, grad = jax.value_and_grad(objective)(params, batch)
            moved = training_step(method, objective, params, state, value, grad, batch)
            return (moved.params, moved.state), Path(params, value)

        return jax.lax.scan(step, (params, method.init(params)), length=steps + 1)[1]

    return jax.device_get(
        run_compiled(record, checked_weights(params), checked_data(batch, "batch"))
    )
