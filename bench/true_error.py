"""The error on unseen points against time, for large networks and data, with compiling counted."""

import functools
import itertools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_ext as ox
from bench import large_tasks, plots
from bench.runner import Figures, Suite
from bench.solvers.ours import objective
from bench.tasks import Layers, Task

CASES: dict[str, Callable[[int], Task]] = {
    "1 output": large_tasks.one_output,
    "16 outputs": large_tasks.sixteen_outputs,
    "50 outputs": large_tasks.fifty_outputs,
    "operator": large_tasks.operator,
    "wide Allen-Cahn": large_tasks.wide_allen_cahn,
    "front": large_tasks.front,
    "Kovasznay": large_tasks.kovasznay,
    "borehole": large_tasks.borehole,
    "ripples": large_tasks.ripples,
    "convection": large_tasks.convection,
}
OURS = {"ox": None, "ox sketched LM": ox.levenberg_marquardt(sketch=1400, geodesic=False)}
# At a rate of one. No package has SOAP for JAX, so ours stands in with the paper's defaults.
PEERS = {"SOAP": ox.soap(1.0), "Muon": optax.contrib.muon(1.0), "Adam": optax.adam(1.0)}

_RATES, _BATCH_SIZES = (3e-3, 1e-2, 3e-2), (256, 1024)
_TRIAL, _WARM_UP = 0.15, 0.05  # Shares of a run's time.
_STRETCH = 20  # Steps between two looks at the clock.

type Snapshots = list[tuple[float, Layers]]


class _Peer:
    """On mini-batches of one size, with a warm-up and a cosine decay over the time."""

    def __init__(self, rule: optax.GradientTransformation, task: Task, size: int) -> None:
        (loss, batch), self._start = objective(task), (task.params, rule.init(task.params))

        def step(batch: Any, rate: float, carry: Any, key: jax.Array) -> Any:
            rows = jax.tree.map(lambda x: x[jax.random.randint(key, (size,), 0, len(x))], batch)
            updates, state = rule.update(jax.grad(loss)(carry[0], rows), carry[1], carry[0])
            return (optax.tree.add_scale(carry[0], rate, updates), state), None

        @jax.jit
        def stretch(batch: Any, carry: Any, rate: float, number: int) -> Any:
            keys = jax.random.split(jax.random.key(number), _STRETCH)
            return jax.lax.scan(functools.partial(step, batch, rate), carry, keys)[0]

        self._stretch, started = functools.partial(stretch, jax.device_put(batch)), time.time()
        jax.block_until_ready(self._stretch(self._start, 0.0, 0))
        self._compiling = time.time() - started

    def run(self, rate: float, seconds: float) -> Snapshots:
        snapshots: Snapshots = []
        carry, started = self._start, time.time()
        while (share := (time.time() - started) / seconds) < 1:
            factor = min(1, 0.01 + share / _WARM_UP) * (1 + math.cos(math.pi * share)) / 2
            carry = jax.block_until_ready(self._stretch(carry, rate * factor, len(snapshots)))
            snapshots.append((self._compiling + time.time() - started, carry[0]))
        return snapshots[:: -max(1, len(snapshots) // 50)][::-1]


def _best_run(name: str, task: Task, error: Any, seconds: float) -> tuple[Snapshots, str]:
    """With the settings that short trials find. Those are not timed."""
    peers = {size: _Peer(PEERS[name], task, size) for size in _BATCH_SIZES}

    def trial(settings: tuple[int, float]) -> float:
        _, layers = peers[settings[0]].run(settings[1], _TRIAL * seconds)[-1]
        return float(jnp.nan_to_num(error(layers), nan=math.inf))

    size, rate = min(itertools.product(_BATCH_SIZES, _RATES), key=trial)
    return peers[size].run(rate, seconds), f"{rate:g}, batches of {size}"


def _our_run(optimizer: Any, task: Task, seconds: float) -> tuple[Snapshots, str | None]:
    (loss, batch), snapshots, started = objective(task), [], time.time()
    result = ox.minimize(
        loss,
        task.params,
        optimizer,
        batch=batch,
        max_steps=10**9,
        max_seconds=seconds,
        callback=lambda result: snapshots.append((time.time() - started, result.params)),
    )
    return snapshots, result.method


def measure(case: str, name: str, seed: int, limit: float) -> Figures:
    task = CASES[case](seed)
    error: Any = task.error
    run = _our_run(OURS[name], task, limit) if name in OURS else _best_run(name, task, error, limit)
    curve = [(at, float(error(layers))) for at, layers in run[0]]
    return {"curve": curve, "error": curve[-1][1], "time": curve[-1][0], "settings": run[1]}


def _against_best_peer(results: dict[str, Figures]) -> None:
    """Adds when each solver first has the lowest error of any peer, on the first seed."""
    curves = {name: figures["curve"] for name, figures in results.items() if "curve" in figures}
    errors = (error for name in PEERS for _, error in curves.get(name, []) if error > 0)
    goal = min(errors, default=0)
    for name, curve in curves.items():
        results[name]["seconds"] = next((at for at, error in curve if error <= goal), math.inf)


SUITE = Suite(
    cases=list(CASES),
    solvers=lambda case: [*(OURS if case == "1 output" else ["ox"]), *PEERS],
    measure=measure,
    columns={
        "error": ("Relative L2 error", "{:.1e}".format),
        "time": ("After", "{:.0f} s".format),
        "seconds": ("At the best peer's error", "{:.1f} s".format),
        "ratio": ("Sooner by", "{:.1f}×".format),
        "settings": ("Settings", str),
    },
    limit=lambda case: 20,
    plot=functools.partial(plots.errors, xlabel="seconds, with compiling"),
    compare=_against_best_peer,
)
