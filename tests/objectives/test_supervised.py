"""Generalised Gauss-Newton steps match `JᵀHJ`, formed densely in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from jax.flatten_util import ravel_pytree

import optax_ext as ox
from tests.helpers import flat, random_tree, relative_error

LM, DAMPING = ox.levenberg_marquardt(), 0.5
TOLERANCE = {np.float32: 1e-4, np.float64: 1e-10}
SHAPES = {"first": (4, 6), "bias": (6,), "last": (6, 3)}


def network(params, x, context):
    """`context` shifts the outputs, to saturate them."""
    return jnp.tanh(x @ params["first"] + params["bias"]) @ params["last"] + context


def softmax(logits, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits, y)


def labels(noise):
    return np.argmax(noise, 1)


# The loss, the targets from normal noise, and the shift of the outputs.
CASES = {
    "softmax": (softmax, labels, 0),
    "saturated softmax": (softmax, labels, 60),
    "centred softmax": (optax.softmax_cross_entropy_with_integer_labels, labels, 60),
    "sigmoid": (optax.sigmoid_binary_cross_entropy, lambda noise: noise > 0, 0),
    "saturated sigmoid": (optax.sigmoid_binary_cross_entropy, lambda noise: noise > 0, 60),
    "Huber, partly linear": (optax.huber_loss, lambda noise: noise, 0),
    "Huber, all linear": (optax.huber_loss, lambda noise: noise + 30, 0),
}
PATHS = {
    "tall": (40, {}),
    "wide": (7, {}),
    "forward": (40, {"jacobian": "forward"}),
    "matrix-free": (40, {"max_size": 10, "cg_steps": 100}),
}


def problem(case, count, dtype):
    loss_fn, targets_from, shift = CASES[case]
    params, x, noise = random_tree([SHAPES, (count, 4), (count, 3)], dtype, scale=0.7)
    return loss_fn, params, (x, targets_from(noise)), jnp.array([shift, 0, -shift], dtype)


@jax.jit(static_argnums=0)
def derivatives(loss_fn, params, batch, context):
    weights, unravel = ravel_pytree(params)

    def of_example(x, y):
        outputs = network(params, x, context)
        jacobian = jax.jacrev(lambda w: network(unravel(w), x, context))(weights)
        slope = jax.grad(lambda z: jnp.mean(loss_fn(z, y)))
        return jacobian.T @ slope(outputs), jacobian.T @ jax.jacfwd(slope)(outputs) @ jacobian

    return jax.tree.map(lambda rows: rows.mean(0), jax.vmap(of_example)(*batch))


def dense_step(loss_fn, params, batch, context, l2, damping):
    with jax.enable_x64(True):
        arguments = optax.tree.cast(params, float), batch, context
        gradient, curvature = map(np.asarray, derivatives(loss_fn, *arguments))
    damped = curvature / 2 + (l2 + damping) * np.eye(len(gradient))
    return -np.linalg.solve(damped, gradient / 2 + l2 * flat(params))


def check_step(case, path, l2, dtype):
    count, settings = PATHS[path]
    loss_fn, params, batch, context = problem(case, count, dtype)
    loss = ox.supervised(network, loss_fn, l2)
    grad = jax.grad(loss)(params, batch, context)
    keywords = {"grad": grad, "value_fn": loss, "batch": batch, "context": context}

    optimizer = ox.levenberg_marquardt(geodesic=False, **settings)
    state = optimizer.init(params)._replace(damping=jnp.asarray(DAMPING, dtype))
    step, state = optimizer.update(grad, state, params, **keywords)
    assert (state.accepted, state.evaluations) == (True, 1)
    expected = dense_step(loss_fn, params, batch, context, l2, DAMPING)
    assert relative_error(step, expected) < TOLERANCE[dtype]


def check_cases(path, dtype):
    for case in CASES:
        check_step(case, path, 0.0, dtype)


def test_wide_steps_in_float32():
    check_cases("wide", np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS)
def test_steps(path, dtype):
    check_cases(path, dtype)


@pytest.mark.parametrize("path", PATHS)
def test_steps_with_a_penalty(path):
    for case in ("softmax", "saturated softmax"):
        check_step(case, path, 0.05, np.float32)


@pytest.mark.parametrize("case", ["softmax", "Huber, partly linear"])
def test_the_value_is_the_mean_loss_plus_the_penalty(case):
    loss_fn, params, (x, y), context = problem(case, 9, np.float32)
    expected = jnp.mean(loss_fn(network(params, x, context), y)) + 0.1 * np.sum(flat(params) ** 2)
    assert ox.supervised(network, loss_fn, 0.1)(params, (x, y), context) == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(), (4,)], ids=["one label", "a sequence"])
@pytest.mark.parametrize("shift", [0, 2000])
def test_the_cross_entropy_keeps_its_digits_beside_large_logits(shape, shift, dtype):
    noise = np.random.default_rng(0).normal(size=(20, *shape, 3))
    y = noise.argmax(-1)
    logits = (noise + 7 * np.eye(3)[y] + shift).astype(dtype)
    log_shares = scipy.special.log_softmax(logits.astype(float), axis=-1)
    loss = ox.supervised(lambda z, row: z[row], optax.softmax_cross_entropy_with_integer_labels)
    value, grad = jax.value_and_grad(loss)(jnp.asarray(logits), (np.arange(20), y))
    assert value == pytest.approx(-np.sum(np.eye(3)[y] * log_shares) / y.size, rel=1e-4)
    assert relative_error(grad, (np.exp(log_shares) - np.eye(3)[y]) / y.size) < 1e-3


def linear(params, x, context):
    return x @ params + context


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["softmax", "sigmoid", "Huber"])
def test_a_convex_problem_converges_from_any_start(name, dtype):
    for case in (case for case in CASES if name in case):
        loss_fn, _, (x, y), context = problem(case, 40, dtype)
        x, start = jnp.c_[x, jnp.ones(40, dtype)], jnp.zeros((5, 3), dtype)
        loss = ox.supervised(linear, loss_fn, 1e-6)
        result = ox.minimize(loss, start, LM, batch=(x, y), context=context)
        assert result.status is ox.Status.CONVERGED, case
        assert result.steps < 100, case
        slope = jax.grad(loss)(result.params, (x, y), context)
        assert np.abs(slope).max() < 10 * TOLERANCE[dtype] ** 0.75, case


def test_separable_classes_end_with_finite_weights():
    x = random_tree((30, 4))
    loss, params = ox.supervised(network, softmax), random_tree(SHAPES, scale=0.5)
    result = ox.minimize(loss, params, LM, batch=(x, labels(x[:, :3])), context=0.0)
    assert result.value < 1e-6
    assert np.isfinite(flat((result.params, result.state))).all()


@pytest.mark.parametrize(
    "batch", [None, np.ones(3), (np.ones(3),) * 3], ids=["none", "one", "three"]
)
def test_the_batch_must_be_a_pair(batch):
    with pytest.raises(TypeError, match=r"`batch=\(inputs, targets\)`"):
        ox.supervised(lambda w, x: w * x, optax.huber_loss)(1.0, batch)
