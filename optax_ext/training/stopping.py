"""The rules that end a run. They look at the end of each round: a fixed number of steps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree
from optax_ext.link import Declaration, Link
from optax_ext.training.log import Log
from optax_ext.training.problem import Problem
from optax_ext.training.result import Status
from optax_ext.training.sampling import CHEAP_STEPS
from optax_ext.vectors import largest

# Beside the values of `Status`: a run goes on, awaits the test for a minimum, or its first loss.
RUNNING, SETTLED, NEW = 0, -1, -2

# A method starts afresh after a failed step, so only the second failure in a row is final.
_FAILED_STEPS = 2
_QUIET_ROUNDS = 2
# Slopes still gain digits where the loss is level, but at last they only follow their rounding.
# So many steps without a new low count as a quiet round.
_LEVEL_STEPS = 20
_NOISY_ROUNDS = 10  # What is measured on changing batches needs this many rounds to show a trend.


class Point(NamedTuple):
    params: PyTree
    value: jax.Array  # On changing batches, a running estimate.
    grad: PyTree  # None on changing batches, and for a method that needs none.
    step: jax.Array


def round_length(problem: Problem, declared: Declaration) -> Any:
    if problem.sampler is not None:
        return problem.sampler.round_length(problem.batch)
    return CHEAP_STEPS if declared.accepted is None and problem.validation is None else 1


def only_descends(problem: Problem, declared: Declaration) -> bool:
    """Whether the weights move just when a descent test passes, and so stay finite."""
    is_whole_step = isinstance(problem.method, Link)
    return is_whole_step and declared.accepted is not None and problem.sampler is None


def first_of(*rules: tuple[Any, int]) -> jax.Array:
    """The status of the first rule that holds, or `RUNNING`."""
    status = jnp.int32(RUNNING)
    for holds, outcome in reversed(rules):
        status = jnp.where(holds, jnp.int32(outcome), status)
    return status


class Progress(NamedTuple):
    """Notices when a run has settled."""

    start_length: jax.Array
    params: PyTree  # At the end of the last round. None where the descent test tells enough.
    value: jax.Array  # There too. On changing batches, after the last round with progress.
    whole_value: jax.Array  # On changing batches, the loss on all data, if there is a target.
    quiet_rounds: jax.Array
    quiet_rounds_needed: jax.Array
    still_steps: jax.Array
    lowest: jax.Array
    level_steps: jax.Array  # Since the loss was at its lowest, for a method with a descent test.

    @staticmethod
    def starting_at(problem: Problem, point: Point, declared: Declaration) -> "Progress":
        needs_weights = problem.tolerance is not None or not only_descends(problem, declared)
        return Progress(
            start_length=largest(point.params),
            params=point.params if needs_weights else None,
            value=point.value,
            whole_value=point.value,
            quiet_rounds=jnp.int32(0),
            quiet_rounds_needed=jnp.int32(_QUIET_ROUNDS),
            still_steps=jnp.int32(0),
            lowest=jnp.full_like(point.value, jnp.inf),
            level_steps=jnp.int32(0),
        )

    def after_round(self, problem: Problem, point: Point, declared: Declaration) -> "Progress":
        tolerance, value, whole_value = problem.tolerance, point.value, self.whole_value
        if self.params is None:
            is_still = ~jnp.asarray(declared.accepted)
        else:
            moved = largest(optax.tree.sub(point.params, self.params))
            is_still = moved == 0

        is_quiet = is_still
        if tolerance is not None and problem.sampler is None:
            # The start gives the weights a scale, also at a minimum in the origin.
            scale = jnp.maximum(largest(point.params), tolerance * self.start_length)
            is_level = jnp.abs(value - self.value) < tolerance * jnp.abs(value)
            is_quiet |= is_level | (moved < tolerance * scale)
        elif tolerance is not None:
            has_no_new_low = (tolerance > 0) & (self.value - value <= tolerance * jnp.abs(value))
            is_quiet, value = (
                is_quiet | has_no_new_low,
                jnp.where(has_no_new_low, self.value, value),
            )
        if problem.sampler is not None:
            # An estimate is no proof, and the loss on all data is worth its cost only for a target.
            whole_value = jax.lax.cond(
                problem.target > -jnp.inf, problem.value, lambda _: self.whole_value, point.params
            )
        lowest, level_steps = self.lowest, self.level_steps
        if declared.accepted is not None and problem.sampler is None:
            level_steps = jnp.where(point.value < lowest, 0, level_steps + 1)
            lowest = jnp.minimum(lowest, point.value)
        return self._replace(
            lowest=lowest,
            level_steps=level_steps,
            params=None if self.params is None else point.params,
            value=value,
            whole_value=whole_value,
            quiet_rounds=jnp.where(is_quiet, self.quiet_rounds + 1, 0),
            still_steps=jnp.where(is_still, self.still_steps + round_length(problem, declared), 0),
        )

    def is_stuck(self, problem: Problem, point: Point, declared: Declaration) -> jax.Array:
        """Whether no more progress can be expected."""
        # Standing still may be a pause, such as a warm-up, so it must last for half of the run.
        is_stuck = self.still_steps >= jnp.maximum(CHEAP_STEPS, problem.max_steps // 2)
        if problem.sampler is None and declared.accepted is not None:
            is_stuck |= ~declared.accepted & (self.still_steps >= _FAILED_STEPS)
        elif problem.sampler is not None and problem.tolerance is not None:
            # Noise hides a slow descent, the longer the slower it is.
            rounds = point.step // round_length(problem, declared)
            has_waited = self.quiet_rounds >= jnp.maximum(_NOISY_ROUNDS, rounds // 2)
            is_stuck |= (problem.tolerance > 0) & has_waited & (self.quiet_rounds < rounds)
        return is_stuck


class EarlyStopping(NamedTuple):
    """The point with the lowest validation loss so far."""

    best: Point
    score: jax.Array
    last_score: jax.Array
    log: Log

    @staticmethod
    def before(problem: Problem, point: Point) -> "EarlyStopping":
        kind = jax.eval_shape(problem.score, point.params)
        worst = jnp.full((), jnp.inf, kind.dtype)
        return EarlyStopping(point._replace(grad=None), worst, worst, Log.empty(kind))

    def after_round(self, problem: Problem, point: Point, rounds: jax.Array) -> "EarlyStopping":
        score, point = problem.score(point.params), point._replace(grad=None)
        is_best = (score < self.score) | (point.step == 0)
        best, lowest = optax.tree.where(is_best, (point, score), (self.best, self.score))
        return EarlyStopping(best, lowest, score, self.log.add(rounds, point.step, score))

    def has_run_out(self, problem: Problem, point: Point, declared: Declaration) -> jax.Array:
        length = round_length(problem, declared)
        waited = point.step // length * length - self.best.step
        if problem.patience is not None:
            return waited >= problem.patience
        least = 0 if problem.sampler is None else _NOISY_ROUNDS * length
        return (waited >= declared.patience) & (waited >= least)


def status_of(
    problem: Problem,
    point: Point,
    progress: Progress,
    early_stopping: EarlyStopping | None,
    declared: Declaration,
) -> jax.Array:
    is_finite, has_overfitted = jnp.isfinite(point.value), jnp.bool(False)
    if early_stopping is not None:
        is_finite &= jnp.isfinite(early_stopping.score)
        has_overfitted = early_stopping.has_run_out(problem, point, declared)
    value = point.value if problem.sampler is None else progress.whole_value
    is_quiet = progress.quiet_rounds >= progress.quiet_rounds_needed
    is_quiet |= progress.level_steps // _LEVEL_STEPS >= progress.quiet_rounds_needed
    return first_of(
        (~is_finite, Status.NON_FINITE),
        (value <= problem.target, Status.TARGET_REACHED),
        (has_overfitted, Status.EARLY_STOPPED),
        (is_quiet | progress.is_stuck(problem, point, declared), SETTLED),
    )
