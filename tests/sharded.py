"""Trains on a mesh and on one device, and prints what `test_sharding.py` compares, as JSON.

The number of devices is fixed when JAX starts, so this runs in a process of its own.
"""

import argparse
import contextlib
import functools
import json
import math
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import optax_ext as ox
from tests.helpers import doubled, flat, relative_error, training_step

STEPS = 3
COMPILATIONS = []


def network(params, x):
    hidden = jnp.tanh(x @ params["first"] + params["bias"])
    return jnp.tanh(hidden @ params["second"]) @ params["last"]


def residuals(params, example):
    return network(params, example[0]) - example[1]


def recurrent(params, example):
    def advance(hidden, _):
        return jnp.tanh(hidden @ params["second"] + params["bias"]), None

    hidden, _ = jax.lax.scan(advance, example[0] @ params["first"], length=3)
    return hidden @ params["last"] - example[1]


def weights(width):
    rng = np.random.default_rng(0)
    shapes = {"first": (3, width), "bias": (width,), "second": (width, width), "last": (width, 2)}
    return {name: rng.normal(size=shape) / shape[0] ** 0.5 for name, shape in shapes.items()}


def data(count, seed=1):
    x = np.random.default_rng(seed).normal(size=(count, 3))
    return x, np.sin(x[:, :2] * x[:, 1:])


SQUARES = ox.least_squares(residuals)
CUSTOM = ox.least_squares(lambda params, example: doubled(residuals(params, example)))
SUPERVISED = ox.supervised(network, optax.huber_loss, l2=1e-4)
TERMS = ox.least_squares(
    {"many": residuals, "few": residuals, "prior": lambda params: params["bias"]},
    weights={"prior": 0.01},
)


def plain(params, batch):
    return jnp.mean(residuals(params, batch) ** 2)


class Case(NamedTuple):
    optimizer: Any
    batch: Any = data(256)
    width: int = 8
    loss: Any = SQUARES
    options: dict | None = None  # For `minimize`. Without them, the README's step runs.


lm = ox.levenberg_marquardt
CASES = {
    "tall": Case(lm(), data(32_768)),
    "recurrent": Case(lm(), loss=ox.least_squares(recurrent)),
    "wide": Case(lm(), data(32), 48),
    "forward": Case(lm(jacobian="forward")),
    "wide-forward": Case(lm(jacobian="forward"), data(32), 16),
    # The preconditioner samples every third example, which no share's length is a multiple of.
    "matrix-free": Case(lm(max_size=16), data(12_400)),
    "supervised": Case(lm(), loss=SUPERVISED),
    "terms": Case(lm(), {"many": data(256), "few": data(7, 2)}, loss=TERMS),
    "wide-terms": Case(lm(), {"many": data(32), "few": data(7, 2)}, 48, TERMS),
    "custom-vjp": Case(lm(), data(8192), loss=CUSTOM),
    "large": Case(lm(), data(140_000), 4),
    "large-uneven": Case(lm(), data(140_001), 4),
    "gauss_newton": Case(ox.gauss_newton(), data(32), 48),
    "sketch": Case(ox.levenberg_marquardt(sketch=150, geodesic=False), data(1024)),
    "corrections": Case(ox.levenberg_marquardt(corrections=8)),
    "bayesian": Case(ox.bayesian_levenberg_marquardt()),
    "bfgs": Case(ox.bfgs()),
    "ssbroyden": Case(ox.ssbroyden()),
    "lbfgs": Case(ox.lbfgs(), data(4096), loss=plain),
    "kronecker_lbfgs": Case(ox.kronecker_lbfgs()),
    "newton_cg": Case(ox.newton_cg()),
    "rprop": Case(ox.rprop(0.01)),
    "adam": Case(ox.adam(0.01)),
    "minimize": Case(None, options={}),
    "minimize-wide": Case(lm(), data(32), 48, options={"validation": data(16, 2)}),
    "minimize-matrix-free": Case(lm(max_size=16), loss=SUPERVISED, options={}),
    "minimize-bfgs": Case(ox.bfgs(), loss=plain, options={"validation": data(16, 2)}),
    "minimize-gauss_newton": Case(ox.gauss_newton(), options={"batch_size": 30}),
    "minimize-adam": Case(ox.adam(0.01), loss=plain, options={"batch_size": 32}),
}


def make_mesh(kind):
    count = jax.device_count()
    if kind == "automatic":
        return Mesh(jax.devices(), ("data",))
    if kind == "pair":
        return Mesh(jax.devices()[:2], ("data",))
    if kind == "grid":
        return jax.make_mesh((2, count // 2), ("data", "other"), (AxisType.Explicit,) * 2)
    if kind == "mixed":
        return jax.make_mesh((2, count // 2), ("data", "other"), (AxisType.Auto, AxisType.Explicit))
    return jax.make_mesh((count,), ("data",), (AxisType.Explicit,))


def placed(tree, mesh, is_data):
    """Data are split over the first axis of the mesh if they divide, and all else is replicated."""

    def place(leaf):
        if mesh is None:
            return jnp.asarray(leaf)
        is_split = is_data and len(leaf) % mesh.shape["data"] == 0
        sharding = NamedSharding(mesh, PartitionSpec("data") if is_split else PartitionSpec())
        return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)

    return jax.tree.map(place, tree)


def collectives(program):
    """For each: its kind, how many numbers its result holds, and whether it is in a loop."""
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    inner, _, entry = program.as_text().partition("\nENTRY ")
    return [
        {
            "kind": kind,
            "size": sum(
                math.prod(map(int, re.findall(r"\d+", shape)))
                for shape in re.findall(r"\[(.*?)\]", result)
            ),
            "is_nested": text is inner,
        }
        for text in (inner, entry)
        for result, kind in re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", text)
    ]


def train(name, mesh):
    """The change of the weights, and figures of the compiled step."""
    case = CASES[name]
    start = weights(case.width)
    params, batch = placed(start, mesh, False), placed(case.batch, mesh, True)
    if case.options is not None:
        options = case.options | {"validation": placed(case.options.get("validation"), mesh, True)}
        result = ox.minimize(
            case.loss, params, case.optimizer, batch=batch, max_steps=STEPS, **options
        )
        return flat(result.params) - flat(start), {}

    state = case.optimizer.init(params)
    step = jax.jit(training_step(case.loss, case.optimizer))
    before = len(COMPILATIONS)
    program = step.lower(params, state, batch).compile()
    for _ in range(STEPS):
        params, state = step(params, state, batch)
    memory = program.memory_analysis()
    return flat(params) - flat(start), {
        "memory": memory.temp_size_in_bytes + memory.argument_size_in_bytes,
        "collectives": collectives(program),
        "weights": flat(params).size,
        "compilations": len(COMPILATIONS) - before,
    }


train_alone = functools.cache(functools.partial(train, mesh=None))


def compare(kind, name):
    expected, alone = train_alone(name)
    mesh = make_mesh(kind)
    with jax.set_mesh(mesh) if kind in ("set_mesh", "mixed") else contextlib.nullcontext():
        change, figures = train(name, mesh)
    return figures | {"error": relative_error(change, expected), "alone": alone.get("memory")}


def note(event, *_, **details):
    if event.endswith("backend_compile_duration") and "step" in details["fun_name"]:
        COMPILATIONS.append(details)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="MESH:CASE")
    parser.add_argument("--join", nargs=2, metavar=("PORT", "RANK"), help="be one of two processes")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 2 if arguments.join else 4)
    if arguments.join:
        port, rank = arguments.join
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=int(rank),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
            initialization_timeout=120,
        )
    jax.monitoring.register_event_duration_secs_listener(note)
    for run in arguments.runs:
        print(json.dumps({run: compare(*run.split(":"))}), flush=True)


if __name__ == "__main__":
    main()
