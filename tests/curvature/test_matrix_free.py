"""Past `max_size`, conjugate gradients give the step that a factorisation would."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ext as ox
from optax_ext.curvature.jacobian import Linearization
from optax_ext.curvature.kronecker import kronecker_estimate
from optax_ext.curvature.krylov import truncated_cg
from tests import models
from tests.curvature.test_systems import (
    DAMPING,
    MODELS,
    TOLERANCE,
    check_step,
    examples,
    first_step,
)
from tests.helpers import DenseReference, doubled, random_tree, relative_error

FREE = {"max_size": 24, "cg_steps": 60}  # Large enough for the sides of the layers.
QUICK = ["linen, convolution"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in MODELS]
)
def test_models(name, x64):
    function, params, shapes = MODELS[name](np.float64)
    batch = examples(shapes, 40, np.float64)
    step = first_step(ox.least_squares(function), params, batch, **FREE)
    expected = DenseReference([(function, batch, 1.0)], params).step(DAMPING, geodesic=True)
    assert relative_error(step, expected) < 1e-10


def test_a_penalty_in_float32():
    function, params, shapes = models.linen_three_outputs(np.float32)
    check_step(function, params, examples(shapes, 40, np.float32), np.float32, l2=0.1, **FREE)


def check_like_direct(loss, params, batch, dtype, **settings):
    direct = first_step(loss, params, batch, **settings)
    free = first_step(loss, params, batch, **settings, **FREE)
    assert relative_error(free, direct) < 100 * TOLERANCE[dtype]


def layers(p, x):
    return jnp.tanh(x @ p["first"]) @ p["last"]


def small_problem(dtype):
    return random_tree([{"first": (3, 8), "last": (8, 2)}, ((50, 3), (50, 2))], dtype, scale=0.5)


def test_terms_that_use_different_weights(x64):
    params, batch = small_problem(np.float64)
    functions = {
        "fit": lambda p, e: layers(p, e[0]) - e[1],
        "slope": lambda p, x: jax.jacfwd(layers, 1)(p, x),
        "prior": lambda p: p["last"][0] - 1,
    }
    loss = ox.least_squares(functions, 0.01, weights={"slope": 0.1})
    check_like_direct(loss, params, {"fit": batch, "slope": batch[0][:7]}, np.float64)


@pytest.mark.parametrize(
    ("function", "settings"),
    [
        (layers, {"scaling": "marquardt"}),
        (lambda p, x: doubled(layers(p, x)), {}),
        pytest.param(layers, {"jacobian": "forward"}, marks=pytest.mark.slow),
    ],
    ids=["marquardt", "custom_vjp", "forward"],
)
def test_settings_and_modes(function, settings):
    loss = ox.least_squares(lambda p, e: function(p, e[0]) - e[1])
    check_like_direct(loss, *small_problem(np.float32), np.float32, **settings)


@pytest.mark.parametrize(
    "count", [18, pytest.param(50, marks=pytest.mark.slow)], ids=["random sums", "forward"]
)
def test_one_example_with_many_residuals(count):
    params, (x, y) = small_problem(np.float32)
    loss = ox.least_squares(lambda p: layers(p, x[:count]) - y[:count])
    free = first_step(loss, params, None, **FREE)
    # The first damping is a share of the trace, which random sums only estimate.
    margin = 0.3 if count == 18 else 1e-4
    assert relative_error(free, first_step(loss, params, None)) < margin
    optimizers = [ox.gauss_newton(1.0, 0.1, **settings) for settings in ({}, FREE)]
    steps = [ox.minimize(loss, params, each, max_steps=1).params for each in optimizers]
    assert relative_error(*steps) < 1e-5


def test_the_preconditioner_has_the_trace_and_cuts_the_iterations(x64):
    function, params, shapes = models.linen_three_outputs(np.float64)
    x = examples(shapes, 500, np.float64)[0] * np.array([1, 0.1, 0.01]) + 0.5
    batch = x, jnp.sin(2 * x * x[:, ::-1])
    reference = DenseReference([(function, batch, 1.0)], params)
    rhs, trace = jnp.asarray(reference.half_gradient), np.trace(reference.normal)
    damped = reference.normal + 1e-6 * trace * np.eye(len(rhs))

    @jax.jit
    def solves(params):
        terms = list(ox.least_squares(function).bind(batch, None).values())
        estimate = kronecker_estimate(Linearization(terms, params, "auto"), 100)
        solve = functools.partial(truncated_cg, lambda v: damped @ v, rhs, 0.0)
        helped = solve(3, precondition=functools.partial(estimate.solve, 1e-6 * trace))
        return estimate.diagonal.sum(), helped.decrease, solve(6).decrease

    total, helped, plain = solves(params)
    assert total == pytest.approx(trace)
    assert helped > plain


@pytest.mark.slow
def test_a_network_trains_about_as_well_with_the_default_iterations():
    function, params, shapes = models.linen_mlp(np.float32)
    x, _ = examples(shapes, 500, np.float32)
    batch, loss = [x, jnp.sin(x[:, :1] * x[:, 1:2])], ox.least_squares(function)
    direct, free = (
        ox.minimize(
            loss, params, ox.levenberg_marquardt(max_size=size), batch=batch, max_steps=steps
        )
        for size, steps in [(None, 40), (100, 80)]
    )
    assert free.value < direct.value < loss(params, batch) / 100


LARGE_RUN = """
import json, jax, jax.numpy as jnp, optax_ext as ox
from optax_ext.flax import MLP

x = jax.random.normal(jax.random.key(0), (100_000, 16))
batch, model = (x, jnp.sin(x[:, :1]) * x[:, 1:2]), MLP([310, 310, 1])
params = model.init(jax.random.key(1), x[0])
assert sum(leaf.size for leaf in jax.tree.leaves(params)) > 100_000
loss = ox.least_squares(lambda p, example: model.apply(p, example[0]) - example[1])
values = ox.minimize(loss, params, ox.levenberg_marquardt(), batch=batch, max_steps=3).history.value
# Not `ru_maxrss`, which starts at the size of the process that runs the tests.
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
print(json.dumps([peak, values.tolist()]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads `/proc`")
def test_100_000_examples_and_weights_train_in_under_3_gb():
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", LARGE_RUN], cwd=root)
    peak, values = json.loads(output)
    print(f"Peak memory {peak / 1e9:.2f} GB, losses {values}")
    assert peak < 3e9
    assert np.all(np.diff(values) < 0)
    assert values[-1] < 0.4  # The best constant gives 0.43.
