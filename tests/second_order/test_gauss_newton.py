import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from optax_ext.flax import MLP
from tests.helpers import flat, random_tree, relative_error, training_step

LOSS = ox.least_squares(lambda w, example: jnp.tanh(example[0] @ w) - example[1])


def trace(w, batches, rate, damping, momentum, l2):
    """The docstring's formula, as one stacked least-squares problem for each step."""
    w, phi, eye = flat(w), np.zeros(len(w)), np.eye(len(w))
    for index, batch in enumerate(batches):
        x, y = (np.asarray(part, float) for part in batch)
        fitted, scale = np.tanh(x @ w), len(x) ** -0.5
        r, jacobian = scale * (fitted - y), scale * (1 - fitted**2)[:, None] * x
        curvature = np.sum(jacobian**2)
        default = np.clip(0.3 * r @ r, 1e-5 * curvature, 0.1 * curvature)
        root = np.sqrt(default if damping is None else damping(index))
        matrix = np.vstack([jacobian, l2**0.5 * eye, root * eye])
        phi = np.linalg.lstsq(matrix, np.hstack([-r, -(l2**0.5) * w, root * momentum * phi]))[0]
        w = w + rate(index) * phi
    return w


def rate(step):
    return 0.5 / (1 + step)


def damping(step):
    return 0.1 * (1 + step)


@pytest.mark.parametrize(("damping", "l2"), [(None, 0.0), (damping, 0.05)], ids=["default", "l2"])
@pytest.mark.parametrize(
    ("count", "max_size"), [(20, None), (4, None), (20, 2)], ids=["tall", "wide", "matrix-free"]
)
def test_it_follows_its_formula(count, max_size, damping, l2, dtype):
    start, *batches = random_tree([(8,)] + [[(count, 8), (count,)]] * 5, dtype, scale=0.5)
    loss = ox.least_squares(lambda w, example: jnp.tanh(example[0] @ w) - example[1], l2)
    optimizer = ox.gauss_newton(rate, damping, 0.8, max_size=max_size)
    step, w, state = jax.jit(training_step(loss, optimizer)), start, optimizer.init(start)
    for batch in batches:
        w, state = step(w, state, batch)
    expected = trace(start, batches, rate, damping, 0.8, l2)
    assert relative_error(w, expected) < {np.float32: 1e-5, np.float64: 1e-7}[dtype]
    assert state.steps == 5


def test_a_nan_batch_is_skipped():
    w, x, y = random_tree([(8,), (4, 8), (4,)], scale=0.5)
    optimizer = ox.gauss_newton()
    step = jax.jit(training_step(LOSS, optimizer))
    before = step(w, optimizer.init(w), (x, y))
    assert np.array_equal(flat(step(*before, (x, y.at[0].set(np.nan)))), flat(before))


def test_the_default_damping_does_not_depend_on_the_units_of_the_loss():
    w, x, y = random_tree([(8,), (40, 8), (40,)], scale=0.5)
    loss = ox.least_squares(lambda w, e, context: context * (jnp.tanh(e[0] @ w) - e[1]))
    options = {"batch": (x, y), "batch_size": 4, "max_steps": 20}
    small, large = (
        ox.minimize(loss, w, ox.gauss_newton(), context=scale, **options) for scale in (1e-6, 1e6)
    )
    assert relative_error(small.params, large.params) < 1e-4


@pytest.mark.thorough
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_the_defaults_beat_adam_step_for_step_on_mini_batches(task):
    x = random_tree((2000, 2))
    wave = jnp.sin(2 * x[:, :1]) * x[:, 1:]
    if task == "regression":
        model, y, loss_fn = MLP([24, 24, 1]), wave, optax.huber_loss
    else:
        model, y = MLP([24, 24, 3]), jnp.digitize(wave[:, 0], jnp.array([-0.2, 0.2]))
        loss_fn = optax.softmax_cross_entropy_with_integer_labels
    loss, params = ox.supervised(model.apply, loss_fn), model.init(jax.random.key(0), x[0])
    ours, adam = (
        ox.minimize(loss, params, optimizer, batch=(x, y), batch_size=50, max_steps=400).params
        for optimizer in (ox.gauss_newton(), optax.adam(0.01))
    )
    assert loss(ours, (x, y)) < min(loss(adam, (x, y)), loss(params, (x, y)) / 5)


@pytest.mark.parametrize(
    ("method", "mode", "hidden"),
    [
        (ox.gauss_newton, jax.grad, 8),
        pytest.param(ox.gauss_newton, jax.grad, 30, marks=pytest.mark.thorough),
        pytest.param(ox.levenberg_marquardt, jax.jacfwd, 8, marks=pytest.mark.thorough),
        pytest.param(ox.levenberg_marquardt, jax.jacfwd, 2, marks=pytest.mark.thorough),
    ],
    ids=["tall", "wide", "LM", "LM by QR"],
)
def test_the_derivative_through_a_step_agrees_with_differences(method, mode, hidden, x64):
    params = random_tree([(1, hidden), (hidden,), (hidden, 1), ()], np.float64)  # One is unused.
    x, optimizer = np.linspace(-1, 1, 40)[:, None], method()
    loss = ox.least_squares(lambda w, e: jnp.tanh(e[0] @ w[0] + w[1]) @ w[2] - e[1])

    def loss_after_a_step(stretch):
        batch = stretch * x, np.sin(3 * x)
        grad, state = jax.grad(loss)(params, batch), optimizer.init(params)
        updates, _ = optimizer.update(grad, state, params, value_fn=loss, batch=batch)
        return loss(optax.apply_updates(params, updates), batch)

    after = jax.jit(loss_after_a_step)
    expected = (after(1 + 1e-5) - after(1 - 1e-5)) / 2e-5
    assert jax.jit(mode(loss_after_a_step))(1.0) == pytest.approx(float(expected), rel=1e-5)
