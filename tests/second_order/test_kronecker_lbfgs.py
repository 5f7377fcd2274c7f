"""What is special to `kronecker_lbfgs`. What holds for all methods is in `contract/`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests import models
from tests.helpers import flat, random_tree, relative_error

LINEAR = ox.least_squares(lambda kernel, example: example[0] @ kernel - example[1])


def correlated(count, dtype):
    """Inputs whose principal axes are oblique, and 100 times as long as each other."""
    rng = np.random.default_rng(0)
    turn, _ = np.linalg.qr(rng.normal(size=(12, 12)))
    x = (rng.normal(size=(count, 12)) * np.geomspace(0.01, 1, 12)) @ turn
    y = x @ rng.normal(size=(12, 3)) + 0.01 * rng.normal(size=(count, 3))
    return x.astype(dtype), y.astype(dtype)


def test_for_one_linear_layer_the_first_direction_is_a_damped_newton_step(x64):
    (x, y), kernel = correlated(200, np.float64), np.zeros((12, 3))
    value, grad = jax.value_and_grad(LINEAR)(kernel, (x, y))
    link = ox.scale_by_kronecker_lbfgs()
    direction, _ = link.update(grad, link.init(kernel), kernel, value_fn=LINEAR, batch=(x, y))

    curvature = x.T @ x / y.size
    damping = 3e-3 * np.sqrt(value * np.trace(curvature) / 12)
    expected = np.linalg.solve(curvature + damping * np.eye(12), grad)
    unit = [flat(vector) / np.linalg.norm(vector) for vector in (direction, expected)]
    assert relative_error(*unit) < 1e-10


@pytest.mark.parametrize("count", [200, 3000])
def test_it_needs_far_fewer_steps_than_lbfgs(count):
    x, y = correlated(count, np.float32)
    least = np.mean((x @ np.linalg.lstsq(x, y)[0] - y) ** 2)
    ours, plain = (
        ox.minimize(LINEAR, np.zeros((12, 3), "f"), method, batch=(x, y), target=1.001 * least)
        for method in (ox.kronecker_lbfgs(), ox.lbfgs(20))
    )
    assert ours.status == ox.Status.TARGET_REACHED
    assert ours.steps < plain.steps / 3


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name != "equinox"))
        for name in models.FACTORED | models.UNFACTORED
    ],
)
def test_it_fits_a_few_examples_with_any_model(name, x64):
    function, params, shapes = (models.FACTORED | models.UNFACTORED)[name](np.float64)
    loss, batch = ox.least_squares(function), random_tree([(3, *s) for s in shapes], np.float64)
    result = ox.minimize(loss, params, ox.kronecker_lbfgs(), batch=batch, max_steps=300)
    assert result.value < 1e-6 * loss(params, batch)


def test_it_finds_a_penalised_classifier_with_a_frozen_bias(x64):
    x, y = correlated(1500, np.float64)
    labels, entropy = y.argmax(axis=1), optax.softmax_cross_entropy_with_integer_labels
    loss = ox.supervised(lambda p, x: x @ p[0] + p[1], entropy, l2=1e-4)
    start = jnp.zeros((12, 3)), jnp.array([0.1, 0.0, -0.1])
    optimizer = ox.freeze(ox.kronecker_lbfgs(), (False, True))
    kernel, bias = ox.minimize(loss, start, optimizer, batch=(x, labels)).params

    shares = np.asarray(jax.nn.softmax(x @ kernel + bias)) - np.eye(3)[labels]
    assert np.abs(x.T @ shares / len(x) + 2e-4 * kernel).max() < 1e-9
    assert (bias == start[1]).all()


def test_a_plain_loss_is_refused():
    with pytest.raises(TypeError, match=r"ox\.least_squares"):
        ox.minimize(lambda w: w**2, 1.0, ox.kronecker_lbfgs())


def test_many_outputs_are_fitted_in_few_steps():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 6)).astype("f")
    y = 1e-4 * rng.normal(size=(300, 48)).astype("f")
    loss = ox.least_squares(lambda w, row: row[0] @ w - row[1])
    result = ox.minimize(
        loss, np.zeros((6, 48), "f"), ox.kronecker_lbfgs(), batch=(x, y), max_steps=10
    )
    np.testing.assert_allclose(result.params, np.linalg.lstsq(x, y)[0], atol=2e-7)
