"""The time to compile one training step, against the JAX peers that have the same algorithm."""

import time
from collections.abc import Callable

from bench import pairs, race, tasks
from bench.runner import Figures, Suite
from bench.solvers.base import Solver
from bench.solvers.ours import Ours

_LM = ("nlls-gram", "Optimistix LM", "JAXopt LM")
PEERS: dict[str, dict[str, Callable[[tasks.Task], Solver]]] = {
    **{
        method: pairs.PEERS[method]
        for method in ("bfgs", "ssbroyden", "lbfgs", "conjugate_gradient")
    },
    "kronecker_lbfgs": pairs.PEERS["lbfgs"],
    "levenberg_marquardt": {name: race.SOLVERS[name] for name in _LM},
}


def measure(case: str, name: str, seed: int, limit: float) -> Figures:
    task = race.CASES["concrete"](seed)
    solver = Ours(task, case) if name.startswith("ox") else PEERS[case][name](task)
    if isinstance(solver, Ours):
        solver.optimizer.init(task.params)  # As the peers' states are made before the clock starts.
    started = time.perf_counter()
    solver.step()
    return {"seconds": time.perf_counter() - started}


SUITE = Suite(
    cases=list(PEERS),
    solvers=lambda case: ["ox", *(name for name in PEERS[case] if name != "SciPy")],
    measure=measure,
    columns={
        "seconds": ("First call", "{:.2f} s".format),
        "ratio": ("Against the quickest peer", "{:.2f}×".format),
    },
)
