"""The compiled pieces of a run: its start, its steps, and the verdict on where it settles.

The steps are the same wherever `advance` is made to pause, so a run can be stopped and resumed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext.box import Box
from optax_ext.checks import PyTree
from optax_ext.compiling import compiled
from optax_ext.link import declaration
from optax_ext.sharding import with_automatic_axes
from optax_ext.training.log import Log, is_kept
from optax_ext.training.problem import Problem
from optax_ext.training.result import Status
from optax_ext.training.sampling import CHEAP_STEPS, Draw, unused_round
from optax_ext.training.stopping import (
    NEW,
    RUNNING,
    SETTLED,
    EarlyStopping,
    Point,
    Progress,
    first_of,
    only_descends,
    round_length,
    status_of,
)
from optax_ext.vectors import (
    all_finite,
    changed_if,
    flatten,
    largest,
    per_weight,
    resolution,
    unflatten,
)
from optax_ext.verdict.finding import Finding, Reason
from optax_ext.verdict.judging import judge
from optax_ext.verdict.site import Question


class Run(NamedTuple):
    point: Point
    state: PyTree
    status: jax.Array
    log: Log
    progress: Progress
    early_stopping: EarlyStopping | None
    first_round: jax.Array | None  # The sampler's number for the run's first round.
    draw: Draw | None
    finding: Finding  # Of the last verdict.


@compiled
@with_automatic_axes
def start(problem: Problem, params: PyTree, state: PyTree) -> Run:
    """A run without its first loss, for which `advance` has the kernels anyway."""
    fresh, sampler = problem.method.start(params), problem.sampler
    if state is not None and _shapes(state) != _shapes(fresh):
        raise ValueError(
            "`state` does not belong to this optimizer and these weights. Pass the optimizer that "
            "made it, or leave `state` out to start afresh."
        )
    first_round = draw = grad = None
    if sampler is not None:
        first_round = jnp.int32(0) if state is None else unused_round(params, state)
        draw = Draw(jnp.int32(-1), sampler.before_first(problem.batch))
    elif problem.needs_gradient:
        grad = optax.tree.zeros_like(params)
    point = Point(params, _zeros_for(problem.value, params), grad, jnp.int32(0))
    run = Run(
        point=point,
        state=fresh if state is None else optax.tree.cast_like(state, fresh),
        status=jnp.int32(NEW),
        log=Log.empty((point.value, _zeros_for(problem.observe, params))),
        progress=Progress.starting_at(problem, point, declaration(fresh)),
        early_stopping=None if problem.validation is None else EarlyStopping.before(problem, point),
        first_round=first_round,
        draw=draw,
        finding=Finding.none(params),
    )
    # Weak types would turn strong in `advance`, and its next call would compile again.
    return jax.tree.map(
        lambda x: jax.lax.convert_element_type(x, x.dtype) if jax.typeof(x).weak_type else x, run
    )


@compiled
@with_automatic_axes
def restart(problem: Problem, params: PyTree, state: PyTree, saved: Run) -> Run:
    """The run that a result was taken from."""
    fresh = start(problem, params, state)
    # Whether the weights of the last round are kept depends on the tolerance.
    last = saved.point.params if saved.progress.params is None else saved.progress.params
    progress = saved.progress._replace(params=None if fresh.progress.params is None else last)
    draw = fresh.draw if saved.draw is None else saved.draw
    saved = saved._replace(state=fresh.state, draw=draw, progress=progress)
    if _shapes(saved) != _shapes(fresh):
        raise ValueError(
            "`resume` is from another kind of run. Pass the optimizer, `batch_size`, `resample`, "
            "`validation` and `monitor` that it had, or start a new run from `result.params`."
        )
    return optax.tree.cast_like(saved, fresh)


@compiled
@with_automatic_axes
def box_of(problem: Problem, params: PyTree) -> Box | None:
    """From a fresh state, as one that the user brings may have had other bounds."""
    return declaration(problem.method.start(params)).box


def lasting_part(problem: Problem, run: Run) -> Run:
    """Without a draw that the round's number gives again."""
    has_memory = problem.sampler is not None and problem.sampler.has_memory
    return run if has_memory else run._replace(draw=None)


def _shapes(tree: PyTree) -> PyTree:
    return jax.tree.structure(tree), list(map(jnp.shape, jax.tree.leaves(tree)))


def _zeros_for(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(function, *arguments))


@with_automatic_axes
def advance(problem: Problem, run: Run, until: Any) -> Run:
    """Goes on until a rule holds, or to step `until`."""
    small_parts = run._replace(state=None, draw=None)
    small_parts = jax.lax.cond(
        run.status == NEW, lambda: _evaluated(problem, run), lambda: small_parts
    )
    # The rules are applied to a resumed run too, as its target or its patience may be new.
    run = _with_status(problem, small_parts._replace(state=run.state, draw=run.draw))
    if only_descends(problem, declaration(run.state)):
        return _rounds(problem, run, until)

    # The weights are checked only now and then. If they are not finite, the steps since the last
    # check are taken again, and one fewer of them.
    def checked_steps(carry: tuple[Run, jax.Array]) -> tuple[Run, jax.Array]:
        before, last = carry
        step = before.point.step
        after = _rounds(problem, before, step + jnp.minimum(CHEAP_STEPS, last - step))
        is_finite = all_finite((after.point.params, after.point.value))
        kept = before._replace(draw=None)
        run = changed_if(~is_finite, lambda _: kept, after._replace(draw=None))
        # On changing batches, the loss is that of the weights before the step.
        lag = ~jnp.isfinite(after.point.value) & (problem.sampler is not None)
        return run._replace(draw=after.draw), jnp.where(is_finite, last, after.point.step - 1 - lag)

    run, last = jax.lax.while_loop(lambda c: _goes_on(*c), checked_steps, (run, jnp.int32(until)))
    has_failed = (last < until) & (run.status == RUNNING)
    return run._replace(status=jnp.where(has_failed, jnp.int32(Status.NON_FINITE), run.status))


def _goes_on(run: Run, until: Any) -> jax.Array:
    return (run.status == RUNNING) & (run.point.step < until)


def _evaluated(problem: Problem, run: Run) -> Run:
    """With its first loss. The state and the draw are left out, as a `cond` would copy them."""
    point, progress, early_stopping = run.point, run.progress, run.early_stopping
    if problem.sampler is None:
        value, grad = problem.evaluate(point.params, problem.batch)
    else:
        value, grad = problem.value(point.params), None
    point = point._replace(value=value, grad=grad)
    progress = progress._replace(value=value, whole_value=value)
    if early_stopping is not None:
        early_stopping = early_stopping.after_round(problem, point, point.step)
    log = run.log.add(point.step, point.step, (value, problem.observe(point.params)))
    run = run._replace(point=point, log=log, progress=progress, early_stopping=early_stopping)
    return run._replace(state=None, draw=None)


def _with_status(problem: Problem, run: Run) -> Run:
    declared = declaration(run.state)
    status = status_of(problem, run.point, run.progress, run.early_stopping, declared)
    return run._replace(status=status)


def _rounds(problem: Problem, run: Run, until: Any) -> Run:
    length = round_length(problem, declaration(run.state))

    def looked(run: Run) -> tuple[Progress, EarlyStopping | None]:
        progress = run.progress.after_round(problem, run.point, declaration(run.state))
        if run.early_stopping is None:
            return progress, None
        rounds = run.point.step // length
        return progress, run.early_stopping.after_round(problem, run.point, rounds)

    def rest_of_round(run: Run) -> Run:
        if isinstance(length, int) and length == 1:
            run = _step(problem, run)
            progress, early_stopping = looked(run)
        else:
            step = run.point.step
            left = length - step % length
            last = step + jnp.minimum(left, until - step)
            run = jax.lax.while_loop(
                lambda run: (run.point.step < last) & _is_open(problem, run.point),
                lambda run: _step(problem, run),
                _with_draw(problem, run, step // length),
            )
            progress, early_stopping = jax.lax.cond(
                run.point.step - step == left,
                lambda: looked(run),
                lambda: (run.progress, run.early_stopping),
            )
        return _with_status(problem, run._replace(progress=progress, early_stopping=early_stopping))

    return jax.lax.while_loop(
        lambda run: _goes_on(run, until) & problem.covers(run.state), rest_of_round, run
    )


def _is_open(problem: Problem, point: Point) -> jax.Array:
    is_finite = jnp.isfinite(point.value)
    return is_finite & (point.value > problem.target) if problem.sampler is None else is_finite


def _with_draw(problem: Problem, run: Run, rounds: jax.Array) -> Run:
    if (sampler := problem.sampler) is None or run.draw is None or run.first_round is None:
        return run
    # A loop that runs once or never. Under `vmap`, a `cond` would shuffle every time.
    number = run.first_round + rounds
    draw = jax.lax.fori_loop(
        number + (run.draw.round_number == number),
        number + 1,
        lambda number, last: Draw(
            number, sampler.draw(problem.batch, number, run.point.params, last.drawn)
        ),
        run.draw,
    )
    return run._replace(draw=draw)


def _step(problem: Problem, run: Run) -> Run:
    (params, value, grad, step), sampler = run.point, problem.sampler
    if sampler is None or run.draw is None:
        params, state, known = problem.step(params, run.state, value, grad, problem.batch)
        value, grad = known or problem.evaluate(params, problem.batch)
        # The search's own value stays: one that comes with a gradient may be rounded otherwise.
        if known and grad is None:
            _, grad = problem.evaluate(params, problem.batch)
    else:
        length = sampler.round_length(problem.batch)
        batch = sampler.batch(problem.batch, run.draw.drawn, step % length)
        batch_value, batch_grad = problem.evaluate(params, batch)
        params, state, _ = problem.step(params, run.state, batch_value, batch_grad, batch)
        value += (batch_value - value) / length  # An estimate that remembers about one round.
    point = optax.tree.cast_like(Point(params, value, grad, step + 1), run.point)

    observed = None
    if problem.monitor is not None:
        unread = _zeros_for(problem.observe, params)
        observed = jax.lax.cond(is_kept(point.step), problem.observe, lambda _: unread, params)
    log = run.log.add(point.step, point.step, (point.value, observed))
    return run._replace(point=point, state=state, log=log)


def judged(problem: Problem, run: Run) -> Run:
    """A settled run with its status. If it goes on, the next verdict comes twice as late."""
    declared, tolerance = declaration(run.state), problem.tolerance
    if problem.box is not None:
        params = _landed(problem, run.point.params, declared.frozen, run.progress.start_length)
        run = run._replace(point=run.point._replace(params=params))
    question = Question(
        problem.bound(problem.batch),
        run.point.params,
        declared.frozen,
        declared.l2,
        0.0 if tolerance is None else tolerance,
        run.progress.start_length,
    )
    finding = judge(question)
    point, progress = run.point._replace(params=None, grad=None), run.progress._replace(params=None)
    declared = declared._replace(patience=0, frozen=None, l2=None, box=None)
    status, needed = _status_after(problem, point, progress, declared, finding.reason)
    progress = run.progress._replace(quiet_rounds_needed=needed)
    return run._replace(status=status, progress=progress, finding=finding)


@compiled
@with_automatic_axes
def _landed(problem: Any, params: PyTree, frozen: PyTree, start_length: jax.Array) -> PyTree:
    """On the bounds that the rounding of a step has just missed, if the loss cannot tell."""
    weights, (lower, upper) = flatten(params), problem.box.flat(params)
    epsilon = 4 * resolution(params)
    nearest = jnp.where(weights - lower < upper - weights, lower, upper)
    is_near = jnp.abs(nearest - weights) <= epsilon * jnp.maximum(start_length, largest(weights))
    if frozen is not None:
        is_near &= per_weight(frozen, params) == 0
    landed = jnp.where(is_near, nearest, weights)
    before, after = jax.lax.map(
        lambda weights: problem.value(unflatten(weights, params)), jnp.stack([weights, landed])
    )
    is_same = jnp.abs(after - before) <= epsilon * jnp.abs(before)
    return unflatten(jnp.where(is_same, landed, weights), params)


@compiled
@with_automatic_axes
def _status_after(
    problem: Problem, point: Point, progress: Progress, declared: Any, reason: jax.Array
) -> tuple[jax.Array, jax.Array]:
    status = first_of(
        (reason == Reason.NON_FINITE, Status.NON_FINITE),
        (reason == Reason.MINIMUM, Status.CONVERGED),
        (progress.is_stuck(problem, point, declared), Status.STALLED),
    )
    needed = progress.quiet_rounds_needed
    return status, jnp.where(status == RUNNING, 2 * needed, needed)


@compiled
@with_automatic_axes
def to_the_end(problem: Problem, run: Run) -> Run:
    """The whole run as one program, for `jit` and `vmap`."""

    # The costly verdict waits outside `advance`, as under `vmap` both sides of a `cond` run.
    def until_judged(run: Run) -> Run:
        run = advance(problem, run, problem.max_steps)
        return jax.lax.cond(run.status == SETTLED, lambda: judged(problem, run), lambda: run)

    return jax.lax.while_loop(
        lambda run: is_open(problem, run.status, run.point.step), until_judged, run
    )


def is_open(problem: Problem, status: Any, step: Any) -> Any:
    return (status < RUNNING) | ((status == RUNNING) & (step < problem.max_steps))
