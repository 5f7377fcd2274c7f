"""`minimize` on batches that change."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from optax_ext import Status
from tests.helpers import random_tree

LINEAR = ox.least_squares(lambda w, e: e[0] @ w - e[1])
SLOPES = np.array([1.0, -2.0, 3.0])
UNIT_RATE = optax.sgd(1.0)


def regression(noise, count=203):
    x, errors = random_tree([(count, 3), (count,)])
    return x, x @ SLOPES + noise * errors


def visit(w, rows):
    """Gradient descent at rate 1 counts how often each example is seen."""
    return -jnp.sum(w[rows])


def visits(count, steps, **options):
    options |= {"batch": np.arange(count), "max_steps": steps, "monitor": jnp.asarray}
    return np.diff(
        ox.minimize(visit, np.zeros(count), UNIT_RATE, **options).history.monitor, axis=0
    )


@pytest.mark.parametrize(("count", "size"), [(10, 1), (10, 3), (12, 4), (100, 3), (4, 9)])
def test_each_epoch_sees_every_example(count, size):
    epoch = -(-count // size)
    seen = visits(count, 12 * epoch, batch_size=size).reshape(12, epoch, count)
    assert np.all(seen.sum(axis=2) == min(size, count))
    assert seen.max() == 1
    assert seen.sum(axis=1).min() == 1
    assert size >= count or len({epoch.tobytes() for epoch in seen}) == 12


def test_the_key_decides_the_order():
    one, again, other = (visits(10, 9, batch_size=3, key=jax.random.key(k)) for k in (1, 1, 2))
    assert np.array_equal(one, again)
    assert not np.array_equal(one, other)


@pytest.mark.parametrize("size", [1, 16])
def test_exact_data_converge(size):
    options = {"batch": regression(0), "batch_size": size, "max_steps": 10**5}
    result = ox.minimize(LINEAR, np.zeros(3), ox.sgd(0.05), **options)
    assert result.status is Status.CONVERGED
    assert result.params == pytest.approx(SLOPES, abs=1e-3)


def test_the_run_stops_when_the_running_estimate_has_settled():
    batch = regression(0.5)
    best = LINEAR(np.linalg.lstsq(*batch)[0], batch)

    def run(rate, tolerance):
        options = {"batch": batch, "batch_size": 4, "max_steps": 30_000, "tolerance": tolerance}
        return ox.minimize(LINEAR, np.zeros(3), optax.inject_hyperparams(ox.sgd)(rate), **options)

    calm, noisy = run(0.002, 0.01), run(0.1, None)
    assert (calm.status, noisy.status) == (Status.CONVERGED, Status.STALLED)
    assert calm.value == LINEAR(calm.params, batch)
    assert calm.value < 1.01 * best
    assert noisy.steps < 5000
    assert run(0.1, 0).status is Status.MAX_STEPS


def test_a_target_is_checked_on_all_the_data():
    batch = regression(0.5)
    options = {"batch": batch, "batch_size": 1, "max_steps": 3000, "tolerance": 0}
    reached = ox.minimize(LINEAR, np.zeros(3), ox.sgd(0.001), target=0.5, **options)
    assert reached.status is Status.TARGET_REACHED
    assert LINEAR(reached.params, batch) <= 0.5
    assert (
        ox.minimize(LINEAR, np.zeros(3), ox.sgd(0.001), target=0.1, **options).status
        is Status.MAX_STEPS
    )


def test_early_stopping_on_mini_batches():
    x, y = regression(0)
    options = {"batch": (x, y), "batch_size": 8, "validation": (x, y / 2), "max_steps": 10**5}
    result = ox.minimize(LINEAR, np.zeros(3), ox.sgd(0.001), **options)
    assert result.status is Status.EARLY_STOPPED
    assert result.params == pytest.approx(SLOPES / 2, abs=0.15)
    assert result.validation == result.history.validation.min()


def test_terms_of_different_lengths_are_each_sampled():
    loss = ox.least_squares({"many": lambda w, y: w[0] - y, "few": lambda w, y: w[1] - y})
    batch = {"many": np.linspace(0, 2, 50), "few": np.array([2.0, 4.0])}
    result = ox.minimize(loss, np.zeros(2), ox.sgd(0.01), batch=batch, batch_size=5, max_steps=2000)
    assert result.params == pytest.approx([1, 3], abs=0.03)


def test_reports_do_not_change_the_run():
    options = {"batch": regression(0.5), "batch_size": 7, "max_steps": 300}
    quiet = ox.minimize(LINEAR, np.zeros(3), ox.momentum(0.01), **options)
    loud = ox.minimize(LINEAR, np.zeros(3), ox.momentum(0.01), progress=lambda *_: None, **options)
    assert np.array_equal(quiet.params, loud.params)


def draw(key):
    return jax.random.uniform(key, (1,))


def test_a_drawn_batch_lasts_for_its_steps_and_the_given_one_comes_first():
    options = {"resample": draw, "resample_every": 3, "max_steps": 12, "monitor": jnp.asarray}
    history = ox.minimize(
        lambda w, x: -w * x[0], 0.0, UNIT_RATE, batch=np.full(1, 5.0), **options
    ).history
    batches = np.diff(history.monitor).reshape(4, 3)
    assert batches == pytest.approx(batches[:, [0, 0, 0]], abs=1e-5)
    assert batches[0, 0] == 5
    assert len(set(batches[:, 0].round(3))) == 4


@pytest.mark.parametrize("method", [ox.levenberg_marquardt, ox.ssbroyden])
def test_fresh_points_pin_down_what_one_batch_cannot(method):
    def two_points(key):
        x = jax.random.normal(key, (2, 3))
        return x, x @ SLOPES

    result = ox.minimize(
        LINEAR, np.zeros(3), method(), resample=two_points, resample_every=2, max_steps=300
    )
    assert result.params == pytest.approx(SLOPES, abs=1e-3)


def test_one_nan_example_returns_the_start():
    x, y = regression(0)
    result = ox.minimize(
        LINEAR, np.ones(3), ox.sgd(0.1), batch=(x, y.at[77].set(np.nan)), batch_size=2
    )
    assert (result.status, result.params.tolist()) == (Status.NON_FINITE, [1, 1, 1])


BAD_CALLS = {
    "`batch_size` must be in": {"batch": np.arange(3), "batch_size": 0},
    "`batch_size` needs the data": {"batch_size": 2},
    "not both": {"batch": np.arange(3), "batch_size": 2, "resample": draw},
    "`resample_every` must be in": {"resample": draw, "resample_every": 0},
    "`resample` gives the shapes": {"batch": np.arange(3), "resample": draw},
    "one row per example": {"batch": (np.arange(3), np.arange(2)), "batch_size": 2},
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input(message):
    with pytest.raises(ValueError, match=message):
        ox.minimize(visit, np.zeros(3), UNIT_RATE, **BAD_CALLS[message])
