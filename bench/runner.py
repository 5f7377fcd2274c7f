"""Runs each measurement in a process of its own, and prints a suite as Markdown."""

import dataclasses
import json
import os
import resource
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Figures = dict[str, Any]

# A solver that needs more fails alone, and does not take the machine down.
_MEMORY_LIMIT = 16 * 2**30


@dataclasses.dataclass(frozen=True)
class Suite:
    """`measure(case, solver, seed)` gives figures, of which `columns` names and formats some.

    Solvers whose names start with `ox` are ours. If there is a figure `seconds`, they are compared
    by it with the fastest peer.
    """

    cases: Sequence[str]
    solvers: Callable[[str], Sequence[str]]
    measure: Callable[[str, str, int], Figures]
    columns: Mapping[str, tuple[str, Callable[[Any], str]]]
    is_seeded: bool = True


def measure_here(suite: Suite, case: str, solver: str, seed: int) -> None:
    """The child's side: prints the figures, or why there are none, as the last line."""
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT, _MEMORY_LIMIT))
    try:
        figures = suite.measure(case, solver, seed)
        figures["gigabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    except ModuleNotFoundError as error:
        figures = {"absent": f"missing: {error.name}"}
    except FileNotFoundError:
        figures = {"absent": "missing: reference data"}
    except NotImplementedError:
        figures = {"absent": "does not apply"}
    print(json.dumps(figures))


def measure_apart(name: str, case: str, solver: str, seed: int, timeout: float) -> Figures:
    command = [sys.executable, "-m", "bench", name, "--child", case, solver, str(seed)]
    # These would hold OpenBLAS to old, slow kernels.
    slow = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    environment = {key: value for key, value in os.environ.items() if key not in slow}
    try:
        child = subprocess.run(
            command, capture_output=True, text=True, timeout=timeout, env=environment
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
    name: str, case: str, solvers: Sequence[str], seeds: int, timeout: float
) -> dict[str, Figures]:
    """The median figures of each solver. Solvers take turns, so that drift hits all alike."""
    runs: dict[str, list[Figures]] = {solver: [] for solver in solvers}
    for seed in range(seeds):
        for solver, earlier in runs.items():
            if not any("absent" in figures for figures in earlier):
                earlier.append(measure_apart(name, case, solver, seed, timeout))
    return {solver: _median(figures) for solver, figures in runs.items()}


def table(suite: Suite, results: dict[str, Figures]) -> str:
    rows = [["Solver", *(title for title, _ in suite.columns.values())]]
    rows.append(["---", *["--:"] * len(suite.columns)])
    for solver, figures in results.items():
        figures = figures | {"ratio": _ratio(solver, results)}
        cells = [
            "" if figures.get(key) is None else show(figures[key])
            for key, (_, show) in suite.columns.items()
        ]
        rows.append([solver, figures.get("absent", cells[0]), *cells[1:]])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _median(runs: list[Figures]) -> Figures:
    if "absent" in runs[-1]:
        return runs[-1]
    return {
        key: value and statistics.median(run[key] for run in runs) for key, value in runs[0].items()
    }


def _ratio(solver: str, results: dict[str, Figures]) -> float | None:
    peers = [
        figures["seconds"]
        for peer, figures in results.items()
        if not peer.startswith("ox") and "seconds" in figures
    ]
    if not solver.startswith("ox") or not peers or "seconds" not in results[solver]:
        return None
    return min(peers) / results[solver]["seconds"]
