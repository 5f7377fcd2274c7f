"""The curvature of a loss of many outputs takes no matrix for each example."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

import optax_ext as ox
from optax_ext.objectives.squares import slim_square
from tests.helpers import random_tree, relative_error, training_step

ENTROPY = optax.softmax_cross_entropy_with_integer_labels
LOGITS, TARGETS = np.random.default_rng(0).normal(size=(2, 2, 6)).astype(np.float32)
LABELS, ALLOWED = np.array([1, 4]), np.arange(6) % 3 > 0
LOSSES = {
    "labels": lambda z: ENTROPY(z, LABELS),
    "saturated": lambda z: ENTROPY(z + 40 * np.eye(2, 6), LABELS),
    "soft labels": lambda z: optax.softmax_cross_entropy(z / 4, TARGETS**2),
    "masked": lambda z: ENTROPY(z, LABELS, where=np.tile(ALLOWED, (2, 1))),
    "two classes left": lambda z: ENTROPY(jnp.where(np.arange(6) % 3 == 1, z, -np.inf), LABELS),
    "sigmoid": lambda z: optax.sigmoid_binary_cross_entropy(z, TARGETS > 0),
    "Huber": lambda z: optax.huber_loss(z, TARGETS),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_slim_square_has_the_gradient_and_the_hessian(name):
    def loss(z):
        return jnp.sum(LOSSES[name](z.reshape(2, 6)))

    @jax.jit
    def derivatives(z):
        square = slim_square(loss, z.reshape(2, 6))
        root = jax.jacfwd(square.residuals)(0 * z)
        return (
            2 * root.T @ square.offset,
            2 * root.T @ root,
            jax.grad(loss)(z),
            jax.hessian(loss)(z),
        )

    gradient, hessian, expected_gradient, expected_hessian = derivatives(LOGITS.ravel())
    assert relative_error(gradient, expected_gradient) < 1e-5
    np.testing.assert_allclose(hessian, expected_hessian, atol=2e-6)


@pytest.mark.parametrize("classes", [4, 150])
def test_a_temperature_for_masked_logits(classes):
    rng = np.random.default_rng(0)
    logits = 3 * rng.normal(size=(200, classes))
    mask = np.where(np.arange(classes) % 4, 0, -np.inf)
    labels = np.argmax(logits / 2 + mask + rng.gumbel(size=logits.shape), axis=1)
    best = minimize_scalar(lambda w: -log_softmax(w * logits + mask, 1)[range(200), labels].mean())
    loss = ox.supervised(lambda w, z: w * z + mask, ENTROPY)
    result = ox.minimize(loss, 1.0, ox.levenberg_marquardt(), batch=(logits, labels))
    assert result.status is ox.Status.CONVERGED
    assert result.steps < 15
    assert result.params == pytest.approx(best.x, rel=1e-4)


def planned_gigabytes(apply_fn, params, optimizer, inputs):
    batch = jax.ShapeDtypeStruct(inputs, "float32"), jax.ShapeDtypeStruct(inputs[:1], "int32")
    step = jax.jit(training_step(ox.supervised(apply_fn, ENTROPY), optimizer))
    program = step.lower(params, optimizer.init(params), batch).compile()
    return program.memory_analysis().temp_size_in_bytes / 1e9


def test_the_memory_for_one_temperature():
    size = planned_gigabytes(lambda t, z: z / t, 1.0, ox.levenberg_marquardt(), (5000, 1000))
    assert size < 0.3


@pytest.mark.thorough
@pytest.mark.parametrize("method", [ox.levenberg_marquardt, ox.kronecker_lbfgs])
def test_the_memory_for_a_classifier(method):
    params = random_tree([(32, 64), (64, 1000)])
    size = planned_gigabytes(lambda p, x: jnp.tanh(x @ p[0]) @ p[1], params, method(), (2000, 32))
    assert size < 0.3
