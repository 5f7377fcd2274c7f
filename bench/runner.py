"""Runs each measurement in a process of its own, and prints a suite as Markdown."""

import dataclasses
import json
import math
import os
import resource
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

Figures = dict[str, Any]

# A solver that needs more fails alone, and does not take the machine down.
_MEMORY_LIMIT = 16 * 2**30
_FAR_BEHIND = 1.25
_CONTENDERS = 2


@dataclasses.dataclass(frozen=True)
class Suite:
    """`measure(case, solver, seed, limit)` gives figures, of which `columns` formats some.

    Solvers whose names start with `ox` are ours. If there is a figure `seconds`, they are compared
    by it with the fastest peer.
    """

    cases: Sequence[str]
    solvers: Callable[[str], Sequence[str]]
    measure: Callable[[str, str, int, float], Figures]
    columns: Mapping[str, tuple[str, Callable[[Any], str]]]
    is_seeded: bool = True
    limit: Callable[[str], float] = lambda case: math.inf  # Seconds after which a run is a miss.
    plot: Callable[[dict[str, dict[str, Figures]], Path], None] | None = None
    compare: Callable[[dict[str, Figures]], None] | None = None  # Adds figures that need all runs.


def measure_here(suite: Suite, case: str, solver: str, seed: int, limit: float) -> None:
    """The child's side: prints the figures, or why there are none, as the last line."""
    if jax.default_backend() == "cpu":  # A GPU's driver reserves far more addresses.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT, _MEMORY_LIMIT))
    try:
        figures = suite.measure(case, solver, seed, limit)
        figures["gigabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    except ModuleNotFoundError as error:
        figures = {"absent": f"missing: {error.name}"}
    except FileNotFoundError:
        figures = {"absent": "missing: reference data"}
    except NotImplementedError:
        figures = {"absent": "does not apply"}
    print(json.dumps(figures))


def measure_apart(
    name: str, case: str, solver: str, seed: int, limit: float, timeout: float
) -> Figures:
    command = [sys.executable, "-m", "bench", name, "--child", case, solver, str(seed), str(limit)]
    # These would hold OpenBLAS to old, slow kernels.
    slow = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    environment = {key: value for key, value in os.environ.items() if key not in slow}
    try:
        child = subprocess.run(
            command,
            capture_output=True,
            text=True,
            timeout=timeout + (limit < math.inf and limit),
            env=environment,
        )
    except subprocess.TimeoutExpired:
        return {"absent": f"over {timeout:g} s"}
    if child.returncode == 0:
        return json.loads(child.stdout.splitlines()[-1])
    if any(words in child.stderr for words in ("Out of memory", "allocate", "bad_alloc")):
        return {"absent": f"over {_MEMORY_LIMIT >> 30} GiB"}
    print(f"{solver} failed on {case}:\n{child.stderr[-1000:]}", file=sys.stderr)
    return {"absent": "failed"}


def run_case(
    name: str, case: str, solvers: Sequence[str], seeds: int, limit: float, timeout: float
) -> dict[str, Figures]:
    """The median figures of each solver. Solvers take turns, so that drift hits all alike.

    A peer whose run alone is far behind the quickest first call is stopped.
    Only contenders get further seeds.
    """
    runs: dict[str, list[Figures]] = {solver: [] for solver in solvers}
    for seed in range(seeds):
        fastest = math.inf
        for solver, earlier in runs.items():
            allowed = limit if _is_ours(solver) else min(limit, max(1, _FAR_BEHIND * fastest))
            if earlier and ("absent" in earlier[-1] or _is_out(solver, runs)):
                continue
            earlier.append(measure_apart(name, case, solver, seed, allowed, timeout))
            if not _is_ours(solver):
                fastest = min(fastest, _time(earlier[-1], "first call"))
    return {solver: _median(figures) for solver, figures in runs.items()}


def _is_ours(solver: str) -> bool:
    return solver.startswith("ox")


def _time(figures: Figures, key: str) -> float:
    return figures[key] if key in figures else figures.get("seconds", math.inf)


def _is_out(solver: str, runs: dict[str, list[Figures]]) -> bool:
    """Whether a peer was far behind on the first seed and no runner-up, by either time."""

    def is_behind(key: str) -> bool:
        results = {
            peer: (_time(first, key), first.get("loss", math.inf))
            for peer, (first, *_) in runs.items()
            if not _is_ours(peer)
        }
        is_contender = solver in sorted(results, key=results.__getitem__)[:_CONTENDERS]
        return not is_contender and results[solver][0] > _FAR_BEHIND * min(results.values())[0]

    return not _is_ours(solver) and is_behind("seconds") and is_behind("first call")


def table(suite: Suite, results: dict[str, Figures]) -> str:
    ratios = {"ratio": "seconds", "first ratio": "first call"}
    results = {
        name: figures | {ratio: _ratio(name, results, key) for ratio, key in ratios.items()}
        for name, figures in results.items()
    }
    columns = {
        key: column
        for place, (key, column) in enumerate(suite.columns.items())
        if place == 0 or any(figures.get(key) is not None for figures in results.values())
    }
    rows = [["Solver", *(title for title, _ in columns.values())], ["---", *["--:"] * len(columns)]]
    for solver, figures in results.items():
        cells = [
            "" if figures.get(key) is None else show(figures[key])
            for key, (_, show) in columns.items()
        ]
        rows.append([solver, figures.get("absent", cells[0]), *cells[1:]])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _median(runs: list[Figures]) -> Figures:
    if "absent" in runs[-1]:
        return runs[-1]

    def median(key: str) -> Any:
        values = [run[key] for run in runs if isinstance(run.get(key), int | float)]
        return statistics.median(values) if values else runs[0][key]

    return {key: median(key) for key in runs[0]}


def _ratio(solver: str, results: dict[str, Figures], key: str) -> float | None:
    peers = [
        figures[key] for peer, figures in results.items() if not _is_ours(peer) and key in figures
    ]
    if not _is_ours(solver) or not peers or key not in results[solver]:
        return None
    return min(peers) / results[solver][key]
