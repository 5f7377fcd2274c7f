"""The time to a target loss."""

import math
import time
from collections.abc import Callable
from functools import partial

from bench import tasks
from bench.runner import Figures, Suite
from bench.solvers import jax_peers
from bench.solvers.base import Solver
from bench.solvers.host_peers import SciPy, TorchLM
from bench.solvers.ours import Ours

_SECONDS = 8

CASES: dict[str, Callable[[int], tasks.Task]] = {
    "sinc": tasks.sinc,
    "concrete": partial(tasks.table, "concrete", [16, 16], 1.1e-2),
    "grid": partial(tasks.table, "grid_stability", [32, 32], 7.5e-3),
    "airfoil": partial(tasks.table, "airfoil", [128, 128], 2e-4),
    "Poisson": partial(tasks.poisson, [32, 32], 1e-8),
    "wide Poisson": partial(tasks.poisson, [64, 64, 64], 1e-5),
}

SOLVERS: dict[str, Callable[[tasks.Task], Solver]] = {
    "ox LM": partial(Ours, method="levenberg_marquardt"),
    "ox SSBroyden": partial(Ours, method="ssbroyden"),
    **{f"Optax Adam {r:g}": partial(jax_peers.optax_adam, rate=r) for r in (1e-2, 3e-3, 1e-3)},
    "Optax L-BFGS": jax_peers.optax_lbfgs,
    "Optimistix LM": partial(jax_peers.optimistix_lm, cholesky=True),
    "Optimistix BFGS": partial(jax_peers.optimistix, method="BFGS"),
    "Optimistix CG": partial(jax_peers.optimistix, method="NonlinearCG"),
    "ssbroyden-optimistix SSBroyden": partial(jax_peers.ssbroyden_optimistix, method="SSBroyden"),
    "nlls-gram LM": jax_peers.nlls_gram,
    "JAXopt LM": partial(jax_peers.jaxopt_lm, damping_parameter=1e-3),
    "JAXopt BFGS": partial(jax_peers.jaxopt, method="BFGS"),
    "SciPy BFGS": partial(SciPy, method="BFGS"),
    "SciPy L-BFGS": partial(SciPy, method="L-BFGS-B"),
    "torch-LM LM": TorchLM,
}


def measure(case: str, name: str, seed: int) -> Figures:
    task = CASES[case](seed)
    return time_to_target(SOLVERS[name](task), task.target)


def time_to_target(solver: Solver, target: float) -> Figures:
    def timed(seconds: float) -> tuple[float, Figures]:
        started = time.perf_counter()
        finish = solver.race(target, seconds)
        return time.perf_counter() - started, finish._asdict()

    (first, _), (second, _) = timed(0), timed(0)
    seconds, finish = timed(_SECONDS)
    seconds = seconds if finish["loss"] <= target else math.inf
    return {"seconds": seconds, "compile": max(first - second, 1e-9), **finish}


SUITE = Suite(
    cases=list(CASES),
    solvers=lambda case: list(SOLVERS),
    measure=measure,
    columns={
        "seconds": ("Time", lambda seconds: f"{seconds:.3f} s" if seconds < math.inf else "miss"),
        "loss": ("Loss", "{:.1e}".format),
        "steps": ("Steps", "{:,.0f}".format),
        "evaluations": ("Evaluations", "{:,.0f}".format),
        "compile": ("Compile", "{:.1f} s".format),
        "gigabytes": ("Memory", "{:.1f} GB".format),
        "ratio": ("Against the fastest peer", "{:.1f}×".format),
    },
)
