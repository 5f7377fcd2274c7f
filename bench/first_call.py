"""The first and a later call of `minimize` in a fresh process, beside those of another checkout.

Run as a script, this file measures whichever `optax_ext` is on the path.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import optax_ext as ox
from bench import race
from bench.runner import Figures, Suite
from bench.solvers.ours import objective

NETWORKS = {"small network": "concrete", "wide network": "airfoil", "physics-informed": "Poisson"}


def arguments(case: str, seed: int) -> dict[str, Any]:
    if case in NETWORKS:
        task = race.CASES[NETWORKS[case]](seed)
        loss, batch = objective(task)
        options = {"target": task.target, "max_steps": 10**6}
        return {"loss": loss, "params": task.params, "batch": batch, **options}
    t = np.linspace(0, 4, 50)
    y = 2 * np.exp(-1.5 * t) + 0.5 + 0.1 * np.random.default_rng(seed).normal(size=50)
    loss = ox.least_squares(lambda w, point: w[0] * jnp.exp(-w[1] * point[0]) + w[2] - point[1])
    return {"loss": loss, "params": jnp.ones(3), "batch": (t, y)}


def calls(case: str, seed: int) -> Figures:
    given, seconds = arguments(case, seed), []
    for _ in range(2):
        started = time.perf_counter()
        result = ox.minimize(**given)
        jax.block_until_ready(result.params)
        seconds.append(time.perf_counter() - started)
    return {"seconds": seconds[0], "later": seconds[1], "steps": result.steps}


def measure(case: str, name: str, seed: int, limit: float) -> Figures:
    root = Path(__file__).parents[1] if name == "ox" else os.environ["OPTAX_EXT_BASELINE"]
    command = [sys.executable, "-P", __file__, case, str(seed)]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(root)})
    return json.loads(output)


SUITE = Suite(
    cases=["formula", *NETWORKS],
    solvers=lambda case: ["ox", "baseline"] if "OPTAX_EXT_BASELINE" in os.environ else ["ox"],
    measure=measure,
    columns={
        "seconds": ("First call", "{:.2f} s".format),
        "later": ("Second call", "{:.3f} s".format),
        "steps": ("Steps", "{:,.0f}".format),
        "ratio": ("Against the baseline", "{:.1f}×".format),
    },
)

if __name__ == "__main__":
    print(json.dumps(calls(sys.argv[1], int(sys.argv[2]))))
