"""Stopping a run from outside, and resuming it."""

import _thread
import dataclasses
import pickle
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import optax_ext as ox
from optax_ext import Status
from tests.fixtures import saved_result
from tests.helpers import ROSENBROCK_START, rosenbrock

LOSS = ox.least_squares(lambda w, e: jnp.tanh(e[0] @ w) - e[1])
X = np.random.default_rng(0).normal(size=(100, 3))
Y = np.tanh(X @ [1.0, -2.0, 0.5]) + 0.1 * np.random.default_rng(1).normal(size=100)
DATA = {"batch": (X[:70], Y[:70])}
HELD_OUT = {"validation": (X[70:], Y[70:])}


def draw(key):
    x = jax.random.normal(key, (70, 3))
    return x, jnp.tanh(x.sum(1))


RUNS = {
    "full batch": (ox.ssbroyden(), DATA, [3, 7]),
    "validation": (ox.levenberg_marquardt(1.0), DATA | HELD_OUT, [2, 5]),
    "mini-batches": (
        optax.adam(0.01),
        DATA | HELD_OUT | {"batch_size": 8, "monitor": jnp.sum, "key": jax.random.key(5)},
        [13, 54, 1100],
    ),
    "resample": (
        ox.momentum(0.01),
        HELD_OUT | {"resample": draw, "resample_every": 7},
        [3, 14, 40],
    ),
}


def assert_same(result, expected):
    assert (result.steps, result.status) == (expected.steps, expected.status)
    for field in ("params", "value", "state", "validation", "history"):
        jax.tree.map(
            np.testing.assert_array_equal, getattr(result, field), getattr(expected, field)
        )


def through_orbax(result, like, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, result)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder, like)


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_equals_an_uninterrupted_one(name, tmp_path):
    optimizer, options, stops = RUNS[name]

    def run(max_steps, **more):
        return ox.minimize(LOSS, np.zeros(3), optimizer, max_steps=max_steps, **options, **more)

    whole, like, part = run(3000), run(0), None
    assert whole.steps > stops[1]
    for stop in stops:
        part = run(stop, resume=part)
        saved = through_orbax(part, like, tmp_path / str(stop))
        assert_same(saved, part)
        for result in (part, saved, pickle.loads(pickle.dumps(part))):
            assert_same(run(3000, resume=result), whole)


def test_a_finished_run_stays_finished_unless_its_goal_moves():
    def run(**options):
        return ox.minimize(rosenbrock, ROSENBROCK_START, ox.bfgs(), **options)

    whole, rough = run(), run(target=0.1)
    assert_same(run(resume=whole), whole)
    assert_same(run(resume=rough, target=0.1), rough)
    assert_same(run(resume=rough), whole)
    assert run(resume=rough, max_steps=2).steps == rough.steps


def test_a_callback_may_keep_its_results_and_stop_the_run():
    def run(**options):
        return ox.minimize(rosenbrock, ROSENBROCK_START, ox.bfgs(), **options)

    kept = []
    stopped = run(callback=lambda r: kept.append(r) or r.value < 1, callback_every=4)
    assert (stopped.status, stopped.value < 1) == (Status.STOPPED, True)
    assert [result.steps for result in kept] == list(range(4, stopped.steps + 1, 4))
    assert_same(kept[-1], stopped)
    assert_same(dataclasses.replace(kept[0], status=Status.MAX_STEPS), run(max_steps=4))
    assert_same(run(resume=kept[0], callback=lambda _: "no boolean"), run())


ENDLESS = {"loss": jnp.negative, "params": 0.0, "optimizer": optax.sgd(1e-3), "max_steps": 2**31}
ENDLESS |= {"resample": lambda key: None, "tolerance": 0}


@pytest.fixture
def slow_compiler():
    def wait(event, *_, **__):
        time.sleep(0.5 * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(wait)
    yield
    jax.monitoring.unregister_event_duration_listener(wait)


def test_the_time_limit_leaves_out_compiling(slow_compiler):
    result = ox.minimize(**ENDLESS, max_seconds=0.4)
    assert (result.status, result.steps > 0) == (Status.TIME_LIMIT, True)
    assert ox.minimize(**ENDLESS, max_seconds=0).steps == 0


def test_compare_counts_the_test_for_a_minimum_as_compiling(slow_compiler, compilations):
    (entry,) = ox.compare(lambda w: (w - 7.25) ** 2, 0.0, {"SGD": optax.sgd(0.5)}).values()
    assert entry.result.status is Status.CONVERGED
    assert entry.compile_seconds > 0.5 * len(compilations) > 0


@pytest.fixture
def handler():
    """Python's own, which a job in the background lacks."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield signal.default_int_handler
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_keeps_the_run(handler):
    timer = threading.Timer(0.05, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt) as caught:
        ox.minimize(**ENDLESS, progress=lambda step, _: step == 1 and timer.start())
    result = caught.value.result
    assert (caught.type, result.status) == (ox.Interrupted, Status.STOPPED)
    assert signal.getsignal(signal.SIGINT) is handler
    options = ENDLESS | {"max_steps": result.steps + 10}
    assert_same(ox.minimize(**options, resume=result), ox.minimize(**options))


def test_a_run_in_another_thread_needs_no_signals():
    results = []
    thread = threading.Thread(
        target=lambda: results.append(ox.minimize(**ENDLESS | {"max_steps": 9}))
    )
    thread.start()
    thread.join()
    assert results[0].steps == 9


def test_calls_that_go_on_from_a_state_see_fresh_batches():
    optimizer, seen, state = optax.sgd(1.0), np.zeros(20_000), None
    for _ in range(10):
        options = {"batch": np.arange(20_000), "batch_size": 20, "max_steps": 100, "state": state}
        result = ox.minimize(lambda w, rows: -w[rows].sum(), seen, optimizer, **options)
        seen, state = result.params, result.state
    assert np.count_nonzero(seen) == pytest.approx(20_000 * (1 - 0.9**10), rel=0.03)


@pytest.mark.parametrize("batch", [None, np.full(1, 5.0)], ids=["drawn", "given"])
def test_calls_that_go_on_from_a_state_draw_fresh_points(batch):
    options = {
        "resample": lambda key: jax.random.uniform(key, (1,)),
        "batch": batch,
        "max_steps": 1,
    }
    path, state = [0.0], None
    for _ in range(5):
        result = ox.minimize(
            lambda w, x: -w * x[0], path[-1], optax.sgd(1.0), state=state, **options
        )
        path, state = [*path, result.params], result.state
    assert len(set(np.diff(path).round(4))) == 5


@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_nan_within_a_round_leaves_the_last_finite_weights(batch_size):
    optimizer = optax.sgd(lambda count: jnp.where(count == 900, jnp.nan, 1.0))
    options = {"batch": np.ones(5000), "batch_size": batch_size}
    result = ox.minimize(lambda w, x: -w * x.mean(), 0.0, optimizer, **options)
    assert (result.status, result.steps, result.params) == (Status.NON_FINITE, 900, 900)
    assert (optax.tree.get(result.state, "count"), result.history.step[-1]) == (900, 900)


def test_mini_batches_do_not_end_outside_the_domain_of_the_loss():
    options = {"batch": np.ones(8), "batch_size": 4}
    result = ox.minimize(lambda w, x: jnp.sqrt(x - w).mean(), 0.0, optax.sgd(0.1), **options)
    assert (result.status, 0 < result.value < 0.5) == (Status.NON_FINITE, True)


def test_a_result_of_the_first_release_restores_whole(tmp_path):
    old = pickle.loads(saved_result().read_bytes())
    options = {"loss": rosenbrock, "optimizer": ox.bfgs()}
    like = dataclasses.replace(
        ox.minimize(params=ROSENBROCK_START, max_steps=0, **options), run=None
    )
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(saved_result().with_suffix(".orbax"), like)
    assert_same(restored, old)
    assert (old.steps, old.status, len(old.history.value)) == (10, Status.MAX_STEPS, 11)
    assert ox.minimize(params=old.params, state=restored.state, **options).value < 1e-9
    with pytest.raises(ValueError, match=r"version 0\.1.*state=result\.state"):
        ox.minimize(params=old.params, resume=old, **options)


def earlier(**options):
    return ox.minimize(LOSS, np.zeros(3), optax.sgd(0.1), max_steps=0, **DATA, **options)


BAD_CALLS = {
    "`max_seconds` must be in": lambda: earlier(max_seconds=-1),
    "`callback` must be a function": lambda: earlier(callback=True),
    "`callback_every`.*Pass both": lambda: earlier(callback_every=5),
    "`callback_every` must be in": lambda: earlier(callback=print, callback_every=0),
    "`resume` must be a `Result`": lambda: earlier(resume={}),
    "Leave `state` out": lambda: earlier(resume=earlier(), state=()),
    "another kind of run": lambda: earlier(resume=earlier(), **HELD_OUT),
    "same loss, data and `key`": lambda: ox.minimize(
        LOSS, np.zeros(3), optax.sgd(0.1), batch=(X, 2 * Y), resume=earlier()
    ),
    "`max_seconds` cannot": lambda: jax.jit(lambda: earlier(max_seconds=1))(),
    "`callback` cannot": lambda: jax.jit(lambda: earlier(callback=print))(),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_CALLS[message]()
