"""The training loop, for those who want none of their own."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from optax_ext.box import box_for, check_start, checked_bounds
from optax_ext.checks import (
    PyTree,
    Scalar,
    check_non_negative,
    check_range,
    checked_count,
    checked_weights,
    is_traced,
)
from optax_ext.compiling import result_types, traced
from optax_ext.data import check_column_order, checked_data
from optax_ext.link import Link
from optax_ext.objectives.objective import BoundLoss, as_objective
from optax_ext.sharding import tracing_for
from optax_ext.training import loop
from optax_ext.training.choice import choose_optimizer, method_for
from optax_ext.training.driver import Callback, Report
from optax_ext.training.implicit import with_derivatives, without_derivatives
from optax_ext.training.problem import Problem, traced_method
from optax_ext.training.result import Result
from optax_ext.training.running import Watch, run_to_result
from optax_ext.training.sampling import first_batch, make_sampler

_NOISY_TOLERANCE = 1e-4


def minimize(
    loss: Callable[..., jax.Array],
    params: PyTree,
    optimizer: optax.GradientTransformation | None = None,
    *,
    batch: PyTree = None,
    max_steps: int = 1000,
    target: Scalar | None = None,
    tolerance: Scalar | None = None,
    context: PyTree = None,
    batch_size: int | None = None,
    key: jax.Array | None = None,
    resample: Callable[..., PyTree] | None = None,
    resample_every: int = 100,
    validation: PyTree = None,
    patience: int | None = None,
    monitor: Callable[[PyTree], PyTree] | None = None,
    state: PyTree = None,
    progress: bool | Report = False,
    max_seconds: float | None = None,
    callback: Callback | None = None,
    callback_every: int | None = None,
    resume: Result | None = None,
    bounds: tuple[PyTree, PyTree] | None = None,
) -> Result:
    """Trains `params` in a compiled loop, which also runs under `jax.jit` and `jax.vmap`.

    Args:
        loss: An objective, or any function `loss(params[, batch][, context])` that gives a scalar.
        params: The starting weights.
        optimizer: Any Optax transformation. If there is none, `result.method` names the choice.
        batch: The training data.
        max_steps: The most steps to take.
        target: A loss that is low enough to stop at.
        tolerance: The relative change of the loss or the weights that counts as no progress. By
            default a full-batch run goes on until rounding stops it, as does one whose points
            follow the weights, and others use 1e-4.
        context: Whatever the loss needs that is not per example.
        batch_size: Trains on shuffled mini-batches of this many examples.
        key: The random key for `batch_size` or `resample`.
        resample: `resample(key[, params[, batch]])` draws a new batch, such as fresh collocation
            points, or just the terms of it that change. `adaptive_points` makes one.
        resample_every: The number of steps on each drawn batch.
        validation: Held-out data. The result has the weights with the lowest loss on them.
        patience: How many steps to wait for a new low of the validation loss. The default suits
            the method.
        monitor: A function of the weights, whose values go to `result.history.monitor`.
        state: An earlier `result.state`, for a new run that keeps what the optimizer has learned.
        progress: True shows a live bar. A function is called in its place with the step and the
            loss, about ten times a second.
        max_seconds: The most wall time to take, without compiling.
        callback: `callback(result)` gets the run so far, to keep or to save. True ends the run.
        callback_every: The steps between two calls. By default it gets about ten a second.
        resume: An earlier result of the same call. The run goes on as if it had never stopped, and
            `max_steps` counts from its first start.
        bounds: `(lower, upper)` for the weights, as `bounded` takes them.

    Raises:
        Interrupted: On Ctrl-C, with the run so far as its `result`.

    Example:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> t = jnp.linspace(0, 1, 20)
        >>> loss = ox.least_squares(lambda rate, point: jnp.exp(-rate * point[0]) - point[1])
        >>> result = ox.minimize(loss, 1.0, batch=(t, jnp.exp(-3 * t)))
        >>> print(result.status, f"{result.params:.4f}")
        CONVERGED 3.0000
    """
    _check_options(tolerance, target, patience, validation, max_seconds, callback, callback_every)
    first_params = checked_weights(params)
    params, state = (first_params, state) if resume is None else _resumed(resume, state)
    objective, name = as_objective(loss), None
    if bounds is not None:
        check_start(box_for(params, *checked_bounds(bounds)), params)
    check_column_order(batch=batch, validation=validation)
    batch = checked_data(batch, "batch", narrowing=False)
    validation = checked_data(validation, "validation", narrowing=False)
    context = checked_data(context, "context")
    if batch is None and resample is not None:
        batch = first_batch(resample, key, first_params)
    sampler = make_sampler(objective, params, batch, batch_size, resample, resample_every, key)

    # Points that seek out the largest residuals make the loss no measure of progress.
    has_moving_points = sampler is not None and sampler.has_memory
    if tolerance is None:
        tolerance = 0.0 if sampler is None or has_moving_points else _NOISY_TOLERANCE

    inputs = params, batch, validation, context
    with tracing_for(inputs):
        step_batch = batch if sampler is None else sampler.batch_type(batch)
        batches = {"batch": batch} | ({} if validation is None else {"validation": validation})
        traced_loss = objective.checked(params, batches, context, step_batch)
        traced_monitor = None if monitor is None else traced(monitor, (params,))
    if optimizer is None:
        may_open = bounds is None and sampler is None
        name, optimizer = choose_optimizer(
            traced_loss, params, batch, context, batch_size, has_moving_points, may_open
        )
    method = method_for(optimizer, params, bounds)
    if isinstance(method, Link):
        method.check(objective)
        method = method.traced()
    else:
        value = BoundLoss(traced_loss, batch, context).value_type(params)
        with tracing_for(inputs):
            method = traced_method(method, objective, params, value, step_batch, context)

    problem = Problem(
        loss=traced_loss,
        method=method,
        batch=batch,
        context=context,
        sampler=sampler,
        validation=validation,
        monitor=traced_monitor,
        max_steps=checked_count("max_steps", max_steps, least=0),
        target=_number(-math.inf if target is None else target),
        tolerance=_number(tolerance) if is_traced(tolerance) or tolerance else None,
        patience=None if patience is None else checked_count("patience", patience),
    )
    problem = jax.tree.map(_on_device, problem)
    problem, params = _with_box(problem, params)
    every = None if callback_every is None else checked_count("callback_every", callback_every)
    watch = Watch(progress, callback, every, max_seconds)
    constants = without_derivatives((problem, first_params, params, state, resume))
    result = run_to_result(name, watch, *constants)
    if is_traced((problem, params, state, result)):
        return with_derivatives(result, problem, params, state)
    return result


def _check_options(
    tolerance: Scalar | None,
    target: Scalar | None,
    patience: int | None,
    validation: PyTree,
    max_seconds: float | None,
    callback: Callback | None,
    callback_every: int | None,
) -> None:
    if tolerance is not None:
        check_non_negative("tolerance", tolerance)
    if target is not None:
        check_range("target", target, -math.inf, math.inf)
    if max_seconds is not None:
        check_range("max_seconds", max_seconds, 0, math.inf, "[]")
    if patience is not None and validation is None:
        raise ValueError("`patience` counts steps without a better `validation` loss. Pass both.")
    if callback is not None and not callable(callback):
        raise TypeError(f"`callback` must be a function of a `Result`, but it is {callback!r}.")
    if callback_every is not None and callback is None:
        raise ValueError(
            "`callback_every` counts the steps between calls of `callback`. Pass both."
        )


def _with_box(problem: Problem, params: PyTree) -> tuple[Problem, PyTree]:
    """With the bounds that the method declares. A traced start cannot be refused, and is moved."""
    if result_types(loop.box_of, problem, params) is None:
        return problem, params
    box: Any = loop.box_of(problem, params)
    check_start(box, params)
    if is_traced((box, params)):
        params = box.clipped(params)
    return dataclasses.replace(problem, box=box), params


def _resumed(result: Result, state: PyTree) -> tuple[PyTree, PyTree]:
    if not isinstance(result, Result):
        raise TypeError(
            f"`resume` must be a `Result` of `minimize`, not a {type(result).__name__}."
        )
    if state is not None:
        raise ValueError("`resume` brings its own state. Leave `state` out.")
    if result.run is None:
        raise ValueError(
            "This result is from version 0.1, which kept too little to resume. Start a new run "
            "from it: `minimize(loss, result.params, optimizer, state=result.state)`."
        )
    return checked_weights(result.run.point.params), result.state


def _on_device(leaf: Any) -> Any:
    """So that data are sent once, and not for each stretch of steps."""
    return jax.device_put(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf


def _number(value: Scalar) -> Scalar:
    """A Python float unless it is traced, so that every kind of number compiles alike."""
    return value if isinstance(value, jax.core.Tracer) else float(value)
