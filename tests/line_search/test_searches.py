import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from hypothesis import example, given
from hypothesis import strategies as st

import optax_ext as ox
from tests.helpers import ROSENBROCK_START, rosenbrock, train

SEARCHES = {
    "wolfe": ox.scale_by_wolfe_linesearch(),
    "brent": ox.scale_by_brent_linesearch(),
    "moller": ox.scale_by_moller_step(),
}
each_search = pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)


def search_once(search, loss, w, direction, **keywords):
    return search.update(direction, search.init(w), w, value_fn=loss, **keywords)


@given(
    seed=st.integers(0, 2**31),
    power=st.integers(-6, 6),
    curv_rtol=st.sampled_from([0.9, 0.1, 0.01]),
    first=st.sampled_from([0.0, 1.0]),
)
@example(seed=983, power=6, curv_rtol=0.1, first=1.0)
def test_the_accepted_step_meets_the_strong_wolfe_conditions(seed, power, curv_rtol, first, dtype):
    w, direction = (np.random.default_rng(seed).normal(size=(2, 2)) * [[1], [10.0**power]]).astype(
        dtype
    )
    search = ox.scale_by_wolfe_linesearch(1e-3, curv_rtol, first)
    step, state = search_once(search, rosenbrock, w, direction)
    step, slope = np.asarray(step, float), scipy.optimize.rosen_der(w.astype(float))
    assert state.accepted
    assert step == pytest.approx(float(state.step_size) * direction, rel=1e-6)
    # The search sees the weights after rounding, which moves the loss and its gradient this much.
    end, spacing = w + step, 2 * np.finfo(dtype).eps * (np.abs(w) + np.abs(step))
    value, grad = rosenbrock(end), scipy.optimize.rosen_der(end)
    grad_error = np.abs(scipy.optimize.rosen_hess(end)) @ spacing
    value_error = (np.abs(grad) + grad_error) @ spacing
    assert value <= rosenbrock(w) + 1e-3 * slope @ step + value_error
    assert abs(grad @ step) <= curv_rtol * abs(slope @ step) + grad_error @ np.abs(step)
    assert abs(state.value - value) <= 1e-5 * value + value_error
    assert np.all(np.abs(state.grad - grad) <= 1e-5 * np.abs(grad) + grad_error)


def valley(x):
    return jnp.exp(x) - 3 * x


@given(start=st.floats(-20, 20, width=32), power=st.integers(-8, 8), sign=st.sampled_from([-1, 1]))
def test_brent_finds_the_minimum_on_either_side(start, power, sign, dtype):
    step, state = search_once(SEARCHES["brent"], valley, start, sign * 10.0**power)
    accuracy = 4 * np.finfo(dtype).eps ** 0.5 * max(1, abs(start - np.log(3)))
    assert start + step == pytest.approx(np.log(3), abs=float(accuracy))
    assert state.evaluations <= 35


def test_brent_takes_no_derivatives():
    def opaque(x):
        return jax.pure_callback(lambda x: np.abs(x - 2) ** 1.5, x, x)

    step, _ = search_once(SEARCHES["brent"], opaque, 0.0, 1.0)
    assert step == pytest.approx(2, abs=2e-3)


COUNTED = {
    "wolfe": optax.chain(optax.sgd(1.0), ox.scale_by_wolfe_linesearch(curv_rtol=0.01)),
    "brent": optax.chain(optax.sgd(1.0), SEARCHES["brent"]),
    "bfgs": ox.bfgs(),
    "conjugate_gradient": ox.conjugate_gradient(),
}


@pytest.mark.parametrize("is_given", [True, False], ids=["value given", "value left out"])
@pytest.mark.parametrize("name", COUNTED)
def test_reported_evaluations_are_real(name, is_given):
    calls, optimizer, w = [], COUNTED[name], jnp.array(ROSENBROCK_START)

    def loss(w):
        jax.debug.callback(lambda _: calls.append(None), w)
        return rosenbrock(w)

    state = optimizer.init(w)
    for _ in range(6):
        value, grad = jax.value_and_grad(rosenbrock)(w)
        known = {"value": value, "grad": grad} if is_given else {}
        calls.clear()
        step, state = optimizer.update(grad, state, w, value_fn=loss, **known)
        w = jax.block_until_ready(w + step)
        jax.effects_barrier()
        assert state[-1].evaluations == len(calls)


@each_search
@pytest.mark.parametrize("rule", [optax.sgd(1e3), optax.adam(0.1)], ids=["sgd", "adam"])
def test_after_a_rule_of_optax_the_loss_never_rises(search, rule):
    path, _ = train(rosenbrock, optax.chain(rule, search), ROSENBROCK_START.astype("f"), 40)
    values = rosenbrock(np.transpose(path))
    assert np.all(np.diff(values) <= 1e-6 * values[:-1])
    assert values[-1] < values[1]


@each_search
@pytest.mark.parametrize(
    ("loss", "direction"),
    [
        (lambda x: jnp.where(x == 1, x, jnp.nan), -1.0),
        (lambda x: jnp.where(x == 1, x, x + 5), -1.0),
        (jnp.square, np.nan),
        (jnp.square, 0.0),
    ],
    ids=["NaN all around", "misleading slope", "NaN direction", "no direction"],
)
def test_a_failed_search_shows_and_does_not_move(search, loss, direction):
    step, state = search_once(search, loss, 1.0, direction)
    assert step == 0
    assert not optax.tree.get(state, "accepted")
    assert all(np.isfinite(leaf) for leaf in jax.tree.leaves(state))


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["lbfgs", "ssbroyden", "conjugate_gradient"])
def test_a_loss_that_drowns_in_its_rounding_ends_the_run_soon(name):
    calls, rng = [], np.random.default_rng(0)
    x = rng.normal(size=(300, 100)).astype("f")
    labels = (x @ rng.normal(size=(100, 3))).argmax(1)

    def loss(w, shift=2000):
        jax.debug.callback(lambda _: calls.append(None), w)
        losses = optax.softmax_cross_entropy_with_integer_labels(x @ w + shift, labels)
        return losses.mean() + 1e-5 * jnp.sum(w**2)

    start = jnp.zeros((100, 3), "f")
    result = ox.minimize(loss, start, getattr(ox, name)(), max_steps=5000)
    assert len(calls) < 3000
    lowest = ox.minimize(lambda w: loss(w, shift=0), start, ox.lbfgs()).value
    assert result.value == pytest.approx(float(lowest), rel=0.02)


def test_the_gradient_can_be_reused_from_the_state():
    optimizer, w = ox.bfgs(), jnp.array(ROSENBROCK_START)
    state, reuse = optimizer.init(w), jax.jit(optax.value_and_grad_from_state(rosenbrock))
    for _ in range(5):
        value, grad = reuse(w, state=state)
        assert grad == pytest.approx(scipy.optimize.rosen_der(np.array(w, float)), rel=1e-4)
        step, state = optimizer.update(grad, state, w, value=value, grad=grad, value_fn=rosenbrock)
        w += step


def test_keywords_reach_a_loss_that_names_them():
    def loss(x, centre, kind):
        return (x - centre) ** 2 if kind == "square" else x

    step, _ = search_once(
        SEARCHES["brent"], loss, 0.0, 1.0, centre=3.0, kind="square", other=object()
    )
    assert step == pytest.approx(3, rel=1e-3)


def test_a_search_of_optax_can_stand_in():
    optimizer = ox.bfgs(linesearch=optax.scale_by_zoom_linesearch(20, initial_guess_strategy="one"))
    assert ox.minimize(rosenbrock, ROSENBROCK_START, optimizer).params == pytest.approx(
        [1, 1], abs=1e-4
    )
