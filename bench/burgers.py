"""The time until a physics-informed network is near the known solution of Burgers' equation."""

import math
import time

from bench import tasks
from bench.runner import Figures, Suite
from bench.solvers.ours import Ours

CASES = {"1e-5": 1e-5}
_STEPS_BETWEEN_LOOKS = 250


def measure(case: str, name: str, seed: int, limit: float) -> Figures:
    task = tasks.burgers(0.0, seed)
    assert task.error is not None
    solver, state, error, steps = Ours(task), None, math.inf, 0
    started = time.perf_counter()
    while error > CASES[case] and time.perf_counter() - started < limit:
        result = solver.minimize(max_steps=_STEPS_BETWEEN_LOOKS, state=state)
        solver.params, state, steps = result.params, result.state, steps + result.steps
        error = float(task.error(result.params))
    return {"seconds": time.perf_counter() - started, "steps": steps, "error": error}


SUITE = Suite(
    cases=list(CASES),
    solvers=lambda case: ["ox"],
    measure=measure,
    columns={
        "seconds": ("Time, with compiling", "{:.0f} s".format),
        "steps": ("Steps", "{:,.0f}".format),
        "error": ("Relative L2 error", "{:.1e}".format),
    },
    limit=lambda case: 600,
)
