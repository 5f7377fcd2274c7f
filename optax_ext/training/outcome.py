"""From a run to its `Result`, and back."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext.checks import PyTree, is_traced
from optax_ext.compiling import compiled
from optax_ext.sharding import with_automatic_axes
from optax_ext.training.loop import Run, lasting_part, restart
from optax_ext.training.problem import Problem
from optax_ext.training.result import History, Result, Status
from optax_ext.training.stopping import RUNNING, EarlyStopping, Point

# A resumed run's loss may differ by this share, as it does on another kind of device.
_SAME_LOSS = 1e-2


def result_of(problem: Problem, run: Run, if_open: Status, method: str | None) -> Result:
    """Outside a trace it works on the host, and compiles nothing for most runs."""
    point, early_stopping = run.point, run.early_stopping
    best, observed = point if early_stopping is None else early_stopping.best, None
    if problem.sampler is not None or problem.monitor is not None:
        best, early_stopping, observed = _last_look(problem, point, early_stopping)

    xp: Any = jnp if is_traced(run) else np
    fetched = jax.device_get if xp is np else lambda tree: tree
    log, entry, steps, status = fetched((run.log, (point.value, observed), point.step, run.status))
    log = log.ending_with(steps, entry)
    history, score = History(log.steps, *log.entries), None
    if early_stopping is not None:
        scores, last_score = fetched((early_stopping.log, early_stopping.last_score))
        scores, score = scores.ending_with(steps, last_score), early_stopping.score
        history = history._replace(validation_step=scores.steps, validation=scores.entries)

    best_step, best_value = fetched((best.step, best.value))
    has_reached = best_value <= problem.target
    status = xp.where(
        status <= RUNNING, xp.where(steps < problem.max_steps, if_open, Status.MAX_STEPS), status
    )
    status = xp.where((status == Status.MAX_STEPS) & has_reached, Status.TARGET_REACHED, status)
    if early_stopping is not None:
        # The weights that are best on the validation data may be from before the target.
        is_short = (status == Status.TARGET_REACHED) & ~has_reached
        # They may be from well before the minimum, too.
        rounding = np.finfo(np.float32).eps * xp.abs(history.value[0])
        excess = best_value - entry[0]
        is_above = (best_step < steps) & (excess > _SAME_LOSS * xp.abs(entry[0]) + rounding)
        is_short |= (status == Status.CONVERGED) & is_above
        status = xp.where(is_short, Status.EARLY_STOPPED, status)
    if xp is np:
        steps, status = int(steps), Status(int(status))
    else:
        status = status.astype(jnp.int32)
    rest = lasting_part(problem, run)._replace(state=None)
    return Result(best.params, best.value, steps, status, history, run.state, score, method, rest)


@compiled
@with_automatic_axes
def _last_look(
    problem: Problem, point: Point, early_stopping: EarlyStopping | None
) -> tuple[Point, EarlyStopping | None, PyTree]:
    """What is measured only at the end of a round, for a run that may end within one."""
    if problem.sampler is not None and early_stopping is not None:
        early_stopping = early_stopping.after_round(problem, point, jnp.int32(0))._replace(
            log=early_stopping.log
        )
    best = point._replace(grad=None) if early_stopping is None else early_stopping.best
    if problem.sampler is not None:
        best = best._replace(value=problem.value(best.params))
    return best, early_stopping, problem.observe(point.params)


def run_of(problem: Problem, result: Result, params: PyTree) -> Run:
    """The run to resume. What it has stored would be stale for another loss or other data."""
    run = restart(problem, params, result.state, result.run)
    if not is_traced((problem, run)):
        saved, now = float(result.value), float(problem.value(result.params))
        rounding = jnp.finfo(run.point.value.dtype).eps * abs(float(result.history.value[0]))
        if abs(now - saved) > _SAME_LOSS * abs(saved) + rounding:
            raise ValueError(
                f"`resume` has a loss of {saved:.4g}, but its weights now give {now:.4g}. Pass the "
                "same loss, data and `key`, or start a new run from `result.params`, with "
                "`state=result.state`."
            )
    return run
