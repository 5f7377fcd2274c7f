"""The time to a target loss."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from bench import plots, tasks, unseen
from bench.runner import Figures, Suite
from bench.solvers import jax_peers
from bench.solvers.base import Solver, ignore
from bench.solvers.host_peers import SciPy, TorchLM
from bench.solvers.ours import Ours, objective

CASES: dict[str, Callable[[int], tasks.Task]] = {
    "sinc": tasks.sinc,
    "concrete": partial(tasks.table, "concrete", [16, 16], 1.1e-2),
    "grid": partial(tasks.table, "grid_stability", [32, 32], 7.5e-3),
    "airfoil": partial(tasks.table, "airfoil", [128, 128], 2e-4),
    "Poisson": partial(tasks.poisson, [32, 32], 1e-8),
    "wide Poisson": partial(tasks.poisson, [64, 64, 64], 1e-5),
    # From here on, a target is the lowest loss seen from a peer in 10 s, or 60 s for Burgers.
    "pendigits": partial(tasks.pendigits, 1e-7),  # A peer reached zero, which is this rounded away.
    "energy": partial(tasks.table, "energy", [16, 16], 5e-4),
    "Burgers": partial(tasks.burgers, 3e-9),
    # The lowest loss that one of the first seven peers reached in 2 s.
    "arm": partial(unseen.arm, 3.6e-6),
    "spirals": partial(unseen.spirals, 1e-7),  # Zero again.
    "shells": partial(unseen.shells, 1e-7),  # And again.
    "pendulum": partial(unseen.pendulum, 3.2e-10),
}

# Peers that are often fast come first, as the fastest so far sets the time for the rest.
SOLVERS: dict[str, Callable[[tasks.Task], Solver]] = {
    "ox": Ours,
    "Optimistix BFGS": partial(jax_peers.optimistix, method="BFGS"),
    "ssbroyden-optimistix": partial(jax_peers.ssbroyden_optimistix, method="SSBroyden"),
    "Optax L-BFGS": jax_peers.optax_lbfgs,
    "JAXopt BFGS": partial(jax_peers.jaxopt, method="BFGS"),
    "torch-LM": TorchLM,
    **{f"Optax Adam {r:g}": partial(jax_peers.optax_adam, rate=r) for r in (1e-2, 3e-3, 1e-3)},
    "nlls-gram": jax_peers.nlls_gram,
    "Optimistix LM": partial(jax_peers.optimistix_lm, cholesky=True),
    "Optimistix CG": partial(jax_peers.optimistix, method="NonlinearCG"),
    "JAXopt LM": partial(jax_peers.jaxopt_lm, damping_parameter=1e-3),
    "SciPy BFGS": partial(SciPy, method="BFGS"),
    "SciPy L-BFGS": partial(SciPy, method="L-BFGS-B"),
}


def measure(case: str, name: str, seed: int, limit: float) -> Figures:
    task = CASES[case](seed)
    figures = time_to_target(SOLVERS[name](task), task, limit)
    if list(task.batch) == ["data"] and seed == 0 and figures["seconds"] < math.inf:
        figures["error"] = _held_out_loss(SOLVERS[name], task, figures["seconds"])
    return figures


def time_to_target(solver: Solver, task: tasks.Task, limit: float) -> Figures:
    def warm_up() -> float:
        started = time.perf_counter()
        solver.race(task.target, 0, ignore)
        return time.perf_counter() - started

    curve: list[tuple[float, float]] = []
    last_weights: Any = None

    def watch(value: float, weights: Callable[[], tasks.Layers]) -> None:
        nonlocal last_weights
        curve.append((time.perf_counter() - started, value))
        last_weights = weights

    first, second = warm_up(), warm_up()
    started = time.perf_counter()
    finish = solver.race(task.target, limit, watch)
    seconds = time.perf_counter() - started if finish.loss <= task.target else math.inf
    compiling = max(first - second, 0)
    return {
        **finish._asdict(),
        "seconds": seconds,
        "compile": compiling,
        "first call": compiling + seconds,
        "curve": curve,
        "error": None if task.error is None else float(task.error(last_weights())),
    }


def _held_out_loss(build: Callable[[tasks.Task], Solver], task: tasks.Task, limit: float) -> float:
    """The lowest that a run on four fifths of the rows passes on the other fifth."""
    training, held_out = task.split()
    solver, loss = build(training), jax.jit(task.loss)
    if isinstance(solver, Ours):
        result = solver.minimize(validation=objective(held_out)[1], target=task.target)
        return float(result.validation or 0)
    losses = []
    # The first run is a warm-up, or compiling would use up the time of the second.
    for seconds in (0, limit):
        solver.race(task.target, seconds, lambda _, get: losses.append(loss(get(), held_out.batch)))
    return float(min(losses))


def _seconds(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds < math.inf else "miss"


SUITE = Suite(
    cases=list(CASES),
    solvers=lambda case: list(SOLVERS),
    measure=measure,
    columns={
        "seconds": ("Time", _seconds),
        "loss": ("Loss", "{:.1e}".format),
        "steps": ("Steps", "{:,.0f}".format),
        "evaluations": ("Evaluations", "{:,.0f}".format),
        "compile": ("Compile", "{:.1f} s".format),
        "first call": ("First call", _seconds),
        "gigabytes": ("Memory", "{:.1f} GB".format),
        "error": ("Held-out error", "{:.2g}".format),
        "ratio": ("Against the fastest peer", "{:.1f}×".format),
        "first ratio": ("First call against the quickest", "{:.1f}×".format),
    },
    limit=lambda case: 90 if case == "Burgers" else 20,
    plot=plots.curves,
)
