"""The time until a physics-informed network is near the known solution of Burgers' equation."""

import time

from bench import tasks
from bench.runner import Figures, Suite
from bench.solvers.ours import Ours

CASES = {"1e-5": 1e-5}
_STEPS_BETWEEN_LOOKS = 250


def measure(case: str, name: str, seed: int, limit: float) -> Figures:
    task = tasks.burgers(0.0, seed)
    error, started = task.error, time.perf_counter()
    assert error is not None
    result = Ours(task).minimize(
        max_steps=10**9,
        max_seconds=limit,
        callback=lambda result: error(result.params) <= CASES[case],
        callback_every=_STEPS_BETWEEN_LOOKS,
    )
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "steps": result.steps, "error": float(error(result.params))}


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
