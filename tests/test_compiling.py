"""A call computes what the user's functions compute now, and compiles only what is new."""

import gc
import sys
import types
import weakref

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from optax_ext import compiling
from tests.helpers import training_step

Y = np.zeros(2, "f")


def by_global(w):
    return w - Y


def by_helper(w):
    return 2 * by_global(w)


class Holder:
    def residuals(self, w):
        return w - self.y


def changing(kind, monkeypatch):
    """Residuals `w − y`, and a function that changes `y`."""
    holder, array = Holder(), np.zeros(2, "f")
    if kind == "attribute":
        return holder.residuals, lambda y: setattr(holder, "y", jnp.full(2, y))
    if kind == "number":
        return holder.residuals, lambda y: setattr(holder, "y", y)
    if kind == "in place":
        return lambda w: w - array, array.fill
    function = by_global if kind == "global" else by_helper
    return function, lambda y: monkeypatch.setattr(sys.modules[__name__], "Y", np.full(2, y, "f"))


def as_loss(form, residuals):
    if form == "squares":
        return ox.least_squares(residuals), ox.levenberg_marquardt()
    return lambda w: jnp.sum(residuals(w) ** 2), ox.lbfgs()


@pytest.mark.parametrize("form", ["squares", "plain"])
@pytest.mark.parametrize("kind", ["global", "attribute", "number", "in place", "helper"])
def test_a_fit_follows_what_its_function_reads_from_outside(kind, form, monkeypatch):
    residuals, change = changing(kind, monkeypatch)
    loss, optimizer = as_loss(form, residuals)
    for y in (3.0, -5.0):
        change(y)
        result = ox.minimize(loss, np.zeros(2), optimizer, target=1e-10)
        assert result.params == pytest.approx([y, y], rel=1e-4)


@pytest.mark.parametrize("form", ["squares", "plain"])
def test_a_plain_loop_follows_it_too(form, monkeypatch):
    residuals, change = changing("global", monkeypatch)
    loss, optimizer = as_loss(form, residuals)
    step, w = training_step(loss, optimizer), jnp.zeros(2)
    state = optimizer.init(w)
    for y in (3.0, -5.0):
        change(y)
        for _ in range(5):
            w, state = step(w, state)
        assert w == pytest.approx([y, y], rel=1e-4)


@pytest.mark.parametrize(
    "factory", [optax.sgd, ox.momentum, ox.nesterov], ids=lambda factory: factory.__name__
)
def test_schedules_monitors_and_samplers_are_read_anew(factory):
    now = types.SimpleNamespace()
    optimizer = factory(lambda count: now.number)
    options = {"resample": lambda key: jnp.full(1, now.number), "monitor": lambda w: now.number + w}

    def loss(w, batch):
        return -w * batch[0]

    for now.number in (2.0, 3.0):
        result = ox.minimize(loss, 0.0, optimizer, max_steps=1, **options)
        assert (result.params, result.history.monitor[0]) == (now.number**2, now.number)
        keywords = {} if factory is optax.sgd else {"value_fn": jnp.negative}
        assert (
            optimizer.update(jnp.float32(-1), optimizer.init(0.0), 0.0, **keywords)[0] == now.number
        )


def identity_with_slope(slope, mode):
    if mode == "jvp":
        function = jax.custom_jvp(lambda x: x)
        function.defjvp(lambda x, tangents: (function(*x), slope * tangents[0]))
    else:
        function = jax.custom_vjp(lambda x: x)
        function.defvjp(lambda x: (x, None), lambda _, g: (slope * g,))
    return function


@pytest.mark.parametrize("mode", ["jvp", "vjp"])
def test_a_changed_derivative_rule_is_seen_and_an_equal_one_compiles_nothing(mode, compilations):
    def first_step(slope):
        return ox.minimize(
            identity_with_slope(slope, mode), 0.0, optax.sgd(1.0), max_steps=1
        ).params

    assert (first_step(2.0), first_step(3.0)) == (-2, -3)
    compilations.clear()
    assert first_step(2.0) == -2
    assert not compilations


def test_python_that_runs_later_is_not_taken_from_an_earlier_function():
    def sweep(measure):
        for number in (1.0, 2.0):
            scaled = jax.custom_vjp(lambda x: x)
            scaled.defvjp(lambda x: (x, None), lambda _, g: (number * g,))  # noqa: B023
            yield measure(ox.least_squares(scaled), lambda: np.float32(number))  # noqa: B023

    def by_callback(_, read):
        return ox.least_squares(lambda w: w * jax.pure_callback(read, w))(1.0)

    assert list(sweep(lambda loss, _: loss(1.0))) == [1, 1]
    assert list(sweep(lambda loss, _: jax.grad(loss)(1.0))) == [2, 4]
    assert list(sweep(by_callback)) == list(sweep(by_callback)) == [1, 4]


def test_constants_inside_a_jitted_helper_are_told_apart():
    for y in (3.0, -5.0):
        helper = jax.jit(lambda w, y=np.full(2, y, "f"): w - y)  # noqa: B008
        assert ox.least_squares(helper)(np.zeros(2)) == y**2


def cell(seed, optimizer, **options):
    rng = np.random.default_rng(seed)
    x, scales = rng.normal(size=(40, 2)), rng.uniform(1, 2, size=2)
    loss = ox.least_squares(lambda w, row: jax.nn.relu(row * scales) @ w - row.sum())
    options |= {"batch": x, "max_steps": 3, "monitor": lambda w: w[0]}
    return ox.minimize(loss, np.ones(2), optimizer(), **options)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (lambda: None, {}),
        (lambda: optax.adam(optax.cosine_decay_schedule(0.1, 9)), {"batch_size": 8}),
        (lambda: optax.chain(optax.clip(1.0), ox.conjugate_gradient()), {}),
        (lambda: ox.gauss_newton(lambda count: 0.1 / (1 + count)), {}),
    ],
    ids=["default", "adam", "chain", "schedule"],
)
def test_rerunning_a_cell_compiles_nothing_even_with_new_data(optimizer, options, compilations):
    first = cell(0, optimizer, **options)
    compilations.clear()
    again, other = cell(0, optimizer, **options), cell(1, optimizer, **options)
    assert not compilations
    assert first.value == again.value != other.value


def test_a_loss_with_a_callback_is_not_compiled_for_each_call(compilations):
    calls = []

    def residuals(w):
        jax.debug.callback(lambda _: calls.append(None), w)
        return w

    ox.least_squares(residuals)(1.0)
    compilations.clear()
    ox.least_squares(residuals)(1.0).block_until_ready()
    assert (len(calls), compilations) == (2, [])


def test_a_warm_call_traces_the_loss_once():
    traces = []
    loss = ox.least_squares(lambda w, y: traces.append(None) or w - y)
    for calls in (1, 2):
        ox.minimize(loss, 1.0, batch=np.arange(9.0), validation=np.full(3, 4.0))
        assert len(traces) == calls


def test_data_that_a_loss_closed_over_are_freed_with_it():
    def fit(y):
        ox.minimize(ox.least_squares(lambda w: w - y), 1.0, optax.sgd(0.1), max_steps=1)
        return weakref.ref(y)

    references = [fit(jnp.full(7, number)) for number in (1.0, 2.0)]
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.thorough
def test_programs_are_freed_as_new_shapes_and_new_functions_come():
    def programs_after(counts):
        for count in counts:
            loss = ox.least_squares(lambda w, y, count=count: w - y / count)
            ox.minimize(loss, 1.0, optax.sgd(0.1), batch=np.ones(count), max_steps=2)
        gc.collect()
        return len(jax.extend.backend.get_backend().live_executables())

    jax.clear_caches()
    calls = compiling.MAX_PROGRAMS // 2
    before, full = programs_after([]), programs_after(range(2, 2 + calls))
    assert before < programs_after(range(100, 110)) <= full <= before + compiling.MAX_PROGRAMS


def test_a_trace_is_freed_with_its_programs():
    def fit():
        loss = ox.least_squares(lambda w: w - 17.5).traced(jnp.float32(1), [None], None)
        ox.minimize(loss, 1.0, ox.levenberg_marquardt(), max_steps=1)
        return weakref.ref(loss.functions.traces[0])

    trace = fit()
    compiling._program.cache_clear()
    gc.collect()
    assert trace() is None
