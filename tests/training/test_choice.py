"""The method that `minimize` takes when it is given none: the table of docs/choosing.md."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

import optax_ext as ox
from optax_ext.objectives.objective import as_objective
from optax_ext.training.choice import choose_optimizer
from tests.helpers import random_tree

total = optax.tree.sum
LOSSES = {
    "squares": ox.least_squares(lambda w, example: example[0] * total(w) - example[1]),
    "supervised": ox.supervised(lambda w, x: x * total(w), optax.huber_loss),
    "two terms": ox.least_squares(
        {"a": lambda w, example: total(w) - example, "b": lambda w: total(w)}
    ),
    "plain": lambda w, batch: total(w) ** 2,
}


@pytest.mark.parametrize(
    ("loss", "weights", "examples", "batch_size", "method"),
    [
        ("squares", 500, 1000, 32, "gauss_newton"),
        ("supervised", 5, 1000, 32, "gauss_newton"),
        ("squares", 5, 20, 32, "levenberg_marquardt"),
        ("squares", 200, 10_000, None, "levenberg_marquardt"),
        ("supervised", 1000, 200, None, "levenberg_marquardt"),
        ("supervised", 201, 201, None, "levenberg_marquardt"),
        ("squares", 3000, 201, None, "levenberg_marquardt"),
        ("plain", 5, 1000, 32, "adam"),
        ("squares", 3001, 201, None, "levenberg_marquardt"),
        ("squares", 100_000, 100_000, None, "levenberg_marquardt"),
        ("plain", 16, 10, None, "bfgs"),
        ("plain", 17, 10, None, "ssbroyden"),
        ("plain", 3001, 10, None, "lbfgs"),
    ],
)
def test_the_choice_follows_the_sizes(loss, weights, examples, batch_size, method):
    arguments = as_objective(LOSSES[loss]), jnp.zeros(weights), (np.ones(examples),) * 2
    assert choose_optimizer(*arguments, None, batch_size)[0] == method


@pytest.mark.parametrize(
    ("loss", "dtype", "weights", "examples", "method"),
    [
        ("squares", np.float32, 1000, 5000, "ssbroyden"),
        ("squares", np.float32, 1010, 5000, "kronecker_lbfgs"),
        ("squares", np.float32, 1010, 200, "levenberg_marquardt"),
        ("squares", np.float32, 40_000, 1599, "levenberg_marquardt"),
        ("squares", np.float32, 40_000, 1600, "kronecker_lbfgs"),
        ("two terms", np.float32, 3000, 5000, "ssbroyden"),
        ("two terms", np.float32, 3010, 1000, "kronecker_lbfgs"),
        ("squares", np.float64, 3000, 5000, "ssbroyden"),
        ("squares", np.float64, 3010, 4096, "levenberg_marquardt"),
        ("squares", np.float64, 3010, 4097, "kronecker_lbfgs"),
        ("supervised", np.float32, 1000, 1000, "lbfgs"),
        ("supervised", np.float64, 1010, 1000, "kronecker_lbfgs"),
        ("plain", np.float32, 5000, 1000, "lbfgs"),
        ("squares", np.float32, 1010, 19_999, "kronecker_lbfgs"),
        ("squares", np.float32, 1010, 20_000, "soap, then kronecker_lbfgs"),
        ("supervised", np.float64, 1010, 20_000, "soap, then kronecker_lbfgs"),
        ("two terms", np.float32, 3010, 20_000, "soap, then kronecker_lbfgs"),
        ("squares", np.float64, 3000, 20_000, "ssbroyden"),
    ],
)
def test_the_choice_for_a_network(loss, dtype, weights, examples, method, x64):
    batch = {"a": np.ones(examples)} if loss == "two terms" else (np.ones(examples),) * 2
    layers = [jnp.zeros((10, weights // 10), dtype), jnp.zeros((0, 1), dtype)]
    arguments = as_objective(LOSSES[loss]), layers, batch
    assert choose_optimizer(*arguments, None, None)[0] == method


def test_a_second_choice_traces_nothing():
    loss = ox.supervised(lambda w, x: x * w.sum(), optax.huber_loss)
    events = []

    def listen(event, *_, **__):
        events.append(event)

    arguments = loss, jnp.zeros(5), (np.ones(9),) * 2, None, None
    choose_optimizer(*arguments)
    jax.monitoring.register_event_duration_secs_listener(listen)
    choose_optimizer(*arguments)
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not events


@pytest.mark.thorough
def test_a_plain_loss_on_mini_batches_learns_digits():
    x, y = load_digits(return_X_y=True)
    params = random_tree([(64, 32), (32, 10)], scale=0.1)

    def logits(w, x):
        return jnp.tanh(x / 16 @ w[0]) @ w[1]

    def loss(w, batch):
        return optax.softmax_cross_entropy_with_integer_labels(logits(w, batch[0]), batch[1]).mean()

    result = ox.minimize(loss, params, batch=(x[::2], y[::2]), batch_size=32)
    assert np.mean(logits(result.params, x[1::2]).argmax(axis=1) == y[1::2]) > 0.94
