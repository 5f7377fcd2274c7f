"""Bayesian Levenberg-Marquardt estimates what its formulas say, and predicts well."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from bench.data import data_path
from optax_ext.flax import MLP
from tests.helpers import flat, random_tree, relative_error, train

LINEAR = ox.least_squares(lambda w, example: example[0] @ w - example[1])
BAYESIAN = ox.bayesian_levenberg_marquardt()


def linear_problem(count, size, dtype, noise=0.5, seed=0):
    x, w, errors = random_tree([(count, size), (size,), (count,)], dtype, seed)
    x = x * jnp.geomspace(1, 0.01, size, dtype=dtype)
    return x, x @ w + noise * errors


def dense_estimates(x, y, w, l2):
    x, y, w = (np.asarray(array, float) for array in (x, y, w))
    eigenvalues = np.linalg.eigvalsh(x.T @ x / len(x))
    effective = np.sum(eigenvalues / (eigenvalues + float(l2)))
    variance = np.sum((x @ w - y) ** 2) / (len(x) - effective)
    return effective, variance**0.5, 2 * effective * variance / (len(x) * w @ w)


@pytest.mark.thorough
@pytest.mark.parametrize("shape", [(80, 20), (30, 30), (30, 50)], ids=["tall", "square", "wide"])
def test_it_converges_to_ridge_regression_with_the_estimated_penalty(shape, dtype):
    x, y = linear_problem(*shape, dtype)
    result = ox.minimize(LINEAR, jnp.zeros(shape[1], dtype), BAYESIAN, batch=(x, y))
    state = result.state
    assert result.status is ox.Status.CONVERGED

    effective, noise, l2 = dense_estimates(x, y, result.params, state.l2)
    assert (state.effective_weights, state.noise_std) == pytest.approx((effective, noise), rel=1e-3)
    assert state.l2 == pytest.approx(l2, rel=0.021)
    assert state.noise_std == pytest.approx(0.5, rel=0.35)
    ridge = np.linalg.solve(x.T @ x + len(x) * state.l2 * np.eye(shape[1]), x.T @ y)
    assert relative_error(result.params, ridge) < 1e-3


def test_the_matrix_free_estimates_are_near_the_dense_ones():
    x, y = linear_problem(400, 100, np.float32, noise=0.1)
    optimizer = ox.bayesian_levenberg_marquardt(max_size=50)
    result = ox.minimize(LINEAR, jnp.zeros(100), optimizer, batch=(x, y))
    effective, noise, _ = dense_estimates(x, y, result.params, result.state.l2)
    assert result.status is ox.Status.CONVERGED
    assert result.state.effective_weights == pytest.approx(effective, abs=3 * effective**0.5)
    assert result.state.noise_std == pytest.approx(noise, rel=0.05)


def test_the_objectives_penalty_is_the_floor():
    x, y = linear_problem(80, 20, np.float32)
    loss = ox.least_squares(lambda w, example: example[0] @ w - example[1], l2=1.0)
    result = ox.minimize(loss, jnp.zeros(20), BAYESIAN, batch=(x, y))
    assert result.status is ox.Status.CONVERGED
    assert relative_error(result.params, np.linalg.solve(x.T @ x + 80 * np.eye(20), x.T @ y)) < 1e-3


def test_exact_data_get_no_penalty():
    x, y = linear_problem(80, 20, np.float32, noise=0.0)
    result = ox.minimize(LINEAR, jnp.zeros(20), BAYESIAN, batch=(x, y))
    assert result.status is ox.Status.CONVERGED
    assert relative_error(result.params, np.linalg.lstsq(x, y)[0]) < 1e-4
    assert result.state.effective_weights == pytest.approx(20, abs=0.01)


@pytest.mark.parametrize("initial_damping", [1e-3, 1e-7])
def test_a_run_does_not_end_before_the_penalty_has_grown(initial_damping):
    x, w, errors = random_tree([(80, 20), (20,), (80,)])
    batch, optimizer = (x, x @ w + 4 * errors), ox.bayesian_levenberg_marquardt(initial_damping)
    result = ox.minimize(LINEAR, jnp.zeros(20), optimizer, batch=batch)
    *_, l2 = dense_estimates(*batch, result.params, result.state.l2)
    assert result.state.l2 == pytest.approx(l2, rel=0.021)


def test_pure_noise_leaves_the_state_finite():
    x, y = random_tree([(80, 20), (80,)])
    path, state = train(LINEAR, BAYESIAN, jnp.ones(20), 400, (x, y))
    assert np.isfinite(flat((path, state))).all()
    assert np.linalg.norm(path[-1]) < np.linalg.norm(np.linalg.lstsq(x, y)[0]) / 3
    assert state.noise_std == pytest.approx(1, rel=0.2)


def test_other_losses_are_refused():
    loss = ox.supervised(lambda w, x: w * x, optax.huber_loss)
    with pytest.raises(TypeError, match=r"needs `ox.least_squares`"):
        ox.minimize(loss, 1.0, BAYESIAN, batch=(np.ones(3), np.ones(3)))


@functools.cache
def network(*features):
    model = MLP(features)
    return model, ox.least_squares(lambda p, example: model.apply(p, example[0]) - example[1])


def held_out_errors(x, y, count, hidden, seed, steps=300):
    """The RMSE of Bayesian LM at its end, and of plain LM at its best."""
    x, y = (((a - a[:count].mean(0)) / a[:count].std(0)).astype("f") for a in (x, y))
    model, loss = network(*hidden, y.shape[1])
    params = model.init(jax.random.key(seed), x[0])
    batch, held_out = (x[:count], y[:count]), (x[count:], y[count:])
    plain = ox.minimize(
        loss, params, ox.levenberg_marquardt(), batch=batch, validation=held_out, patience=50
    )
    bayesian = ox.minimize(loss, params, BAYESIAN, batch=batch, max_steps=steps)
    return float(loss(bayesian.params, held_out)) ** 0.5, float(plain.validation) ** 0.5


def friedman(x):
    u = (x + 1) / 2
    wave = 10 * np.sin(np.pi * u[:, 0] * u[:, 1])
    return wave + 20 * (u[:, 2] - 0.5) ** 2 + 10 * u[:, 3] + 5 * u[:, 4]


# The function, its inputs, the noise, the number of examples, and the hidden layers.
SYNTHETIC = {
    "as many residuals as weights": (lambda x: np.sin(4 * x[:, 0]), 1, 0.2, 61, [20]),
    "weak signal": (lambda x: np.sin(4 * x[:, 0]), 1, 1.0, 200, [20]),
    "sinc": (lambda x: np.sinc(3 * x[:, 0]), 1, 0.05, 100, [16, 16]),
    "product": (lambda x: np.sin(3 * x[:, 0]) * x[:, 1], 2, 0.1, 200, [16, 16]),
    "Friedman": (friedman, 10, 1.0, 300, [40]),
}


def synthetic_errors(name, seed):
    function, inputs, noise, count, hidden = SYNTHETIC[name]
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (count + 1000, inputs))
    y = function(x) + noise * rng.normal(size=len(x))
    return held_out_errors(x, y[:, None], count, hidden, seed)


TABLES = {"concrete": 1, "energy": 2, "airfoil": 1, "grid_stability": 1}  # And their outputs.


def table_errors(name, seed):
    rows = np.loadtxt(data_path(f"tabular/{name}.csv"), delimiter=",", skiprows=1)
    rows = np.random.default_rng(seed).permutation(rows)[:1600]
    return held_out_errors(*np.split(rows, [-TABLES[name]], 1), 600 // TABLES[name], [32, 32], seed)


def test_a_network_with_as_many_residuals_as_weights_does_not_collapse():
    bayesian, plain = synthetic_errors("as many residuals as weights", 0)
    assert bayesian < 1.15 * plain < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("name", SYNTHETIC)
def test_it_ends_near_the_best_that_plain_lm_passes(name):
    assert max(np.divide(*synthetic_errors(name, seed)) for seed in range(5)) < 1.15


@pytest.mark.slow
@pytest.mark.parametrize("name", TABLES)
def test_it_does_so_on_real_tables(name):
    try:
        assert max(np.divide(*table_errors(name, seed)) for seed in range(3)) < 1.15
    except FileNotFoundError as error:
        pytest.skip(str(error))
