"""Running the loop in short stretches, to report from Python in between."""

import time
from collections.abc import Callable
from typing import Literal, TypeAlias

from tqdm.auto import tqdm

from optax_ext.checks import is_traced
from optax_ext.training import loop
from optax_ext.training.problem import Problem
from optax_ext.training.stopping import RUNNING

Report: TypeAlias = Callable[[int, float], object]

_SECONDS_BETWEEN_REPORTS = 0.1


def advance_with_reports(
    problem: Problem, run: loop.Run, report: Report | Literal[True]
) -> loop.Run:
    """Finishes the run. `report` gets the step and the loss; True stands for a progress bar."""
    if is_traced((problem, run)):
        raise ValueError(
            "`progress` cannot report from inside `jit` or `vmap`. Leave it out there."
        )
    if callable(report):
        return _in_stretches(problem, run, report)

    with tqdm(total=problem.max_steps, unit="step") as bar:

        def show(step: int, value: float) -> None:
            bar.set_postfix(loss=f"{value:.3e}", refresh=False)
            bar.update(step - bar.n)

        return _in_stretches(problem, run, show)


def _in_stretches(problem: Problem, run: loop.Run, report: Report) -> loop.Run:
    step, stretch = 0, 0  # The first call takes no step, so that compiling is over when it reports.
    while True:
        started = time.perf_counter()
        run = loop.advance(problem, run, min(step + stretch, problem.max_steps))
        reached, seconds = int(run.point.step), time.perf_counter() - started
        taken, step = reached - step, reached
        report(step, float(run.point.value))
        if int(run.status) != RUNNING or step >= problem.max_steps:
            return run
        stretch = max(1, int(taken * min(16, _SECONDS_BETWEEN_REPORTS / seconds)))
