"""Training on a sharded batch: four simulated devices, in one process or in two."""

import functools
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import optax_ext as ox
from tests import sharded
from tests.helpers import training_step

pytestmark = pytest.mark.thorough  # Each case starts a process.

ROUNDING = 1e-11  # Of the change of the weights in three steps, in float64.
OTHER_MESHES = ("set_mesh", "grid", "mixed")
NUMBERS = 32  # A bound on the scalars that XLA sends along with an array.


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def launch(*arguments):
    finished = subprocess.run(
        [sys.executable, "-m", "tests.sharded", *arguments],
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"no_proxy": "127.0.0.1"},
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )
    assert finished.returncode == 0, finished.stderr
    lines = (json.loads(line) for line in finished.stdout.splitlines() if line.startswith("{"))
    return [report for line in lines for report in line.values()]


@functools.cache
def reports(case, meshes=("explicit", "automatic")):
    found = launch(*(f"{mesh}:{case}" for mesh in meshes))
    assert len(found) == len(meshes)
    return found


def sizes(report, keep):
    return [collective["size"] for collective in report["collectives"] if keep(collective)]


QUICK = ["tall", "wide", "minimize-adam"]


@pytest.mark.parametrize("case", [c if c in QUICK else slow(c) for c in sharded.CASES])
def test_four_devices_give_the_result_of_one(case):
    assert max(report["error"] for report in reports(case)) < ROUNDING


@pytest.mark.slow
@pytest.mark.parametrize("case", ["tall", "wide", "matrix-free", "lbfgs", "minimize-gauss_newton"])
def test_two_mesh_axes_and_a_mesh_as_context(case):
    assert max(report["error"] for report in reports(case, OTHER_MESHES)) < ROUNDING


@pytest.mark.slow
def test_every_kind_of_mesh_shares_the_work_among_all_its_devices():
    for report in reports("tall", OTHER_MESHES):
        assert report["memory"] < 0.5 * report["alone"]
        assert max(sizes(report, lambda c: c["is_nested"])) <= report["weights"] + NUMBERS


@pytest.mark.parametrize(
    "runs",
    [
        ["explicit:minimize-adam"],
        slow(["explicit:tall", "automatic:wide", "explicit:matrix-free", "automatic:forward"]),
        slow(["automatic:bfgs", "explicit:ssbroyden", "automatic:lbfgs", "explicit:adam"]),
    ],
    ids=" ".join,
)
def test_two_processes_give_the_result_of_one_device(runs):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda rank: launch("--join", port, rank, *runs), "01")
    assert len(first) == len(runs)
    assert max(report["error"] for report in first) < ROUNDING
    assert [report["error"] for report in first] == [report["error"] for report in second]


@pytest.mark.parametrize("case", ["tall", "wide"])
def test_the_second_step_compiles_nothing(case):
    assert [report["compilations"] for report in reports(case)] == [1, 1]


@pytest.mark.parametrize("case", ["tall", "wide"])
def test_four_devices_need_less_memory_each(case):
    for report in reports(case):
        assert report["memory"] < 0.7 * report["alone"]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["tall", "wide", "wide-forward", "matrix-free", "large", "lbfgs"])
def test_memory_falls_as_devices_are_added(case):
    two, four = reports(case, ("pair", "automatic"))
    assert four["memory"] < two["memory"] < two["alone"]


@pytest.mark.parametrize(
    "case", ["tall", *map(slow, ["forward", "recurrent", "supervised", "custom-vjp", "large"])]
)
def test_the_tall_path_adds_up_its_matrix_once(case):
    for report in reports(case):
        weights = report["weights"]
        assert sizes(report, lambda c: c["kind"] != "all-reduce") == []
        assert max(sizes(report, lambda c: c["is_nested"])) <= 2 * weights + NUMBERS
        once = sum(sizes(report, lambda c: not c["is_nested"]))
        assert weights**2 / 2 <= once <= weights**2 + 2 * weights + NUMBERS  # With the gradient.


def test_the_wide_path_gathers_only_thin_factors():
    case = sharded.CASES["wide"]
    rows = case.batch[1].size
    for report in reports("wide"):
        gathered = sizes(report, lambda c: c["kind"] != "all-reduce")
        assert max(gathered) <= rows * max(rows, case.width)
        assert max(sizes(report, lambda c: c["kind"] != "all-reduce" and c["is_nested"])) <= rows
        assert sum(sizes(report, bool)) < rows * report["weights"] / 4


@pytest.mark.slow
def test_no_device_gathers_a_jacobian_that_has_no_factors():
    rows = sharded.CASES["wide-forward"].batch[1].size
    for report in reports("wide-forward"):
        assert max(sizes(report, bool)) <= rows * report["weights"] / 4


@pytest.mark.slow
@pytest.mark.parametrize("case", ["matrix-free", "bfgs", "ssbroyden", "lbfgs", "newton_cg", "adam"])
def test_the_other_methods_add_up_only_vectors(case):
    for report in reports(case):
        assert sizes(report, lambda c: c["kind"] != "all-reduce") == []
        assert max(sizes(report, bool)) <= 2 * report["weights"] + NUMBERS


@pytest.mark.parametrize("optimizer", [ox.levenberg_marquardt, ox.bfgs])
def test_a_shard_map_that_splits_the_data_is_refused(optimizer):
    params = jax.device_put(sharded.weights(2))
    step = functools.partial(
        training_step(sharded.SQUARES, optimizer()), params, optimizer().init(params)
    )
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("data",))
    split = jax.shard_map(
        step, mesh=mesh, in_specs=PartitionSpec("data"), out_specs=PartitionSpec()
    )
    with pytest.raises(ValueError, match="only one device's examples"):
        jax.eval_shape(split, sharded.data(4))


def test_a_plain_loss_may_close_over_data_with_explicit_axes():
    mesh = jax.make_mesh((1,), ("data",), (AxisType.Explicit,))
    points = sharded.placed(np.arange(4.0, dtype=np.float32), mesh, is_data=True)
    start = sharded.placed(np.zeros(1, np.float32), mesh, is_data=False)
    result = ox.minimize(lambda centre: ((centre - points) ** 2).mean(), start, ox.bfgs())
    np.testing.assert_allclose(result.params, 1.5, rtol=1e-5)
