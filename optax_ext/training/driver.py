"""Drives a run from Python in short stretches, for Ctrl-C, time limits, reports and callbacks."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Callable, Iterator

import jax
import numpy as np
from tqdm.auto import tqdm

from optax_ext.compiling import compiled, run_clock
from optax_ext.sharding import largest_on_any_host
from optax_ext.training import loop
from optax_ext.training.outcome import result_of
from optax_ext.training.problem import Problem
from optax_ext.training.result import Interrupted, Result, Status
from optax_ext.training.stopping import SETTLED

type Report = Callable[[int, float], object]
type Callback = Callable[[Result], object]

# Each stretch allocates its buffers anew, which for a large model takes as long as a step.
_SECONDS, _SECONDS_IF_WATCHED = 0.4, 0.1
_MAX_GROWTH = 16  # Of a stretch's steps over the last one's: later steps may cost more.

# A state with a dense matrix takes longer to copy than many steps do.
_advance = compiled(loop.advance, consumes=1)


@dataclasses.dataclass
class Driver:
    problem: Problem
    run: loop.Run
    method: str | None
    max_seconds: float
    report: Report | None
    callback: Callback | None
    callback_every: int | None

    def result(self) -> Result:
        try:
            ending = self._drive()
            return self._result(self.run, ending)
        except KeyboardInterrupt:
            raise Interrupted(self._result(self.run, Status.STOPPED)) from None

    def _drive(self) -> Status:
        """Gives the status for a run that no rule has ended."""
        started, is_watched = run_clock(), self.report or self.callback
        # The first stretch compiles, and takes no step, as its time does not count.
        step, stretch = int(self.run.point.step), 0
        while True:
            until = min(step + stretch, max(step, self.problem.max_steps))
            if self.callback_every is not None:
                until = min(until, (step // self.callback_every + 1) * self.callback_every)
            before = run_clock()
            status, reached = self._advance_to(until)
            seconds = run_clock() - before
            taken, step = reached - step, reached

            if self.report is not None:
                self.report(step, float(self.run.point.value))
            is_due = taken > 0 and step % (self.callback_every or 1) == 0
            is_stopped = is_due and self._calls_for_stop()
            elapsed = run_clock() - started
            numbers = seconds, elapsed, is_stopped
            seconds, elapsed, stops = largest_on_any_host(numbers, self.run.status)
            if stops or not loop.is_open(self.problem, status, step):
                return Status.STOPPED
            if elapsed >= self.max_seconds:
                return Status.TIME_LIMIT
            wanted = min(
                _SECONDS_IF_WATCHED if is_watched else _SECONDS, self.max_seconds - elapsed
            )
            stretch = max(1, int(min(taken * wanted / seconds, _MAX_GROWTH * max(stretch, taken))))

    def _advance_to(self, until: int) -> tuple[int, int]:
        with _uninterrupted():
            self.run = _advance(self.problem.stage(self.run.state), self.run, until)
            status = int(self.run.status)
        if status == SETTLED:
            self.run = loop.judged(self.problem, self.run)
        return int(self.run.status), int(self.run.point.step)

    def _calls_for_stop(self) -> bool:
        if self.callback is None:
            return False
        # The next stretch overwrites the run's own arrays.
        run = jax.tree.map(_copy, loop.lasting_part(self.problem, self.run))
        result = self._result(run, Status.STOPPED)
        answer = self.callback(result)
        return getattr(answer, "dtype", type(answer)) == np.dtype(bool) and bool(answer)

    def _result(self, run: loop.Run, if_open: Status) -> Result:
        return result_of(self.problem, run, if_open, self.method)


def _copy(array: jax.Array) -> jax.Array:
    return jax.device_put(array, array.sharding if array.committed else None, may_alias=False)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back: the old run is consumed before the new one is assigned."""
    if threading.current_thread() is not threading.main_thread():  # Signals go to that one alone.
        yield
        return
    held: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler or signal.SIG_DFL)
    if held:
        signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def reporting(progress: bool | Report, total: int) -> Iterator[Report | None]:
    """The user's function, or for True one that shows a bar."""
    if callable(progress) or not progress:
        yield progress or None
        return
    with tqdm(total=total, unit="step") as bar:

        def show(step: int, value: float) -> None:
            bar.set_postfix(loss=f"{value:.3e}", refresh=False)
            bar.update(step - bar.n)

        yield show
