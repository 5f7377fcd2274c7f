"""The default for many examples: SOAP on mini-batches, then `kronecker_lbfgs` on all of them."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ext as ox
from tests.helpers import flat, random_tree

OPENED = "soap, then kronecker_lbfgs"
LINEAR = ox.least_squares(lambda w, row: row[0] @ jnp.vstack(w) - row[1])


def linear_data(unit=1.0):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 130))
    y = unit * (x @ rng.normal(size=(130, 8)) + rng.normal(size=(20_000, 8)))
    return [np.zeros((65, 8), "f")] * 2, (x.astype("f"), y.astype("f"))


@pytest.mark.thorough
@pytest.mark.parametrize("unit", [1.0, 1e6, 1e-6])
def test_it_ends_at_the_minimum_of_all_data(unit):
    start, (x, y) = linear_data(unit)
    result = ox.minimize(LINEAR, start, batch=(x, y))
    assert (result.method, result.status) == (OPENED, ox.Status.CONVERGED)
    best = np.linalg.lstsq(x.astype(float), y.astype(float))[0]
    np.testing.assert_allclose(np.vstack(result.params), best, atol=unit * 3e-4)
    assert np.all(np.diff(result.history.value) <= 1e-6 * result.history.value[1:])


def test_a_resumed_run_equals_a_whole_one_across_both_stages():
    start, batch = linear_data()
    whole = ox.minimize(LINEAR, start, batch=batch)
    part = ox.minimize(LINEAR, start, batch=batch, max_steps=3)
    assert not part.state.is_finishing
    np.testing.assert_allclose(
        part.value, np.mean((batch[0] @ np.vstack(part.params) - batch[1]) ** 2), 1e-5
    )

    resumed = ox.minimize(LINEAR, start, batch=batch, resume=pickle.loads(pickle.dumps(part)))
    assert resumed.state.is_finishing
    np.testing.assert_array_equal(resumed.history.value, whole.history.value)
    np.testing.assert_array_equal(resumed.params, whole.params)


@pytest.mark.thorough
def test_under_jit_it_takes_both_stages_too():
    start, (x, y) = linear_data()
    result = jax.jit(lambda y: ox.minimize(LINEAR, start, batch=(x, y)))(y)
    assert (result.method, result.status) == (OPENED, ox.Status.CONVERGED)
    np.testing.assert_allclose(np.vstack(result.params), np.linalg.lstsq(x, y)[0], atol=1e-3)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "options", [{"bounds": (-1, 1)}, {"resample": lambda key, w, batch: batch}], ids=list
)
def test_bounds_and_moving_points_get_no_opening(options):
    start, batch = linear_data()
    assert ox.minimize(LINEAR, start, batch=batch, max_steps=0, **options).method != OPENED


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1, 1000])
def test_a_network_learns_more_from_each_pass_than_on_all_data(unit):
    def network(w, x):
        return jnp.tanh(jnp.tanh(x @ w[0] + w[1]) @ w[2] + w[3]) @ w[4]

    x = np.random.default_rng(0).uniform(-1, 1, (22_000, 3)).astype("f")
    y = unit * (np.sin(2 * x[:, 0] * x[:, 1]) + x[:, 2] ** 2)
    loss = ox.least_squares(lambda w, row: network(w, row[0]) - row[1])
    start = random_tree([(3, 32), (32,), (32, 32), (32,), (32,)], scale=0.2)
    batch = x[2000:], y[2000:]
    opened = ox.minimize(loss, start, batch=batch, max_steps=30)
    plain = ox.minimize(loss, start, ox.kronecker_lbfgs(), batch=batch, max_steps=60)

    def error(result):
        return np.std(flat(network(result.params, x[:2000])) - y[:2000])

    assert opened.method == OPENED
    assert error(opened) < error(plain) / 3
