"""Narrow networks take their examples along the last axis. Plain `vmap` is the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.ode import odeint

import optax_ext as ox
from tests import models
from tests.helpers import doubled, random_tree, relative_error

COUNT = 257
TOLERANCE = {np.float32: 1e-5, np.float64: 1e-13}
SHAPES = {"kernel": (3, 5), "bias": (5,), "table": (1000,)}


def layer(p, x):
    return x @ p["kernel"] + p["bias"]


def doubled_in_place(x):
    array = jax.new_ref(x)
    array[...] += x
    return array[...]


FUNCTIONS = {
    "mutable array": lambda p, x: layer(p, doubled_in_place(x)),
    "kernel first": lambda p, x: jnp.sin(p["kernel"].T @ x) * x[0],
    "custom rules": lambda p, x: doubled(jax.nn.relu(layer(p, x))),
    "softmax": lambda p, x: jax.nn.log_softmax(layer(p, x))[jnp.argmax(x)],
    "lookup": lambda p, x: layer(p, x) * p["table"][jnp.abs(100 * x[0]).astype(int)],
    "branch": lambda p, x: jax.lax.cond(x[0] > 0, jnp.sin, jnp.cos, layer(p, x)),
    "scan": lambda p, x: jax.lax.scan(lambda h, s: (jnp.tanh(h * s), h), layer(p, x), x)[1],
    "slope": lambda p, x: jax.jvp(lambda x: jnp.tanh(layer(p, x)), (x,), (jnp.ones_like(x),))[1],
    "two of its vectors": lambda p, x: layer(p, x) @ layer(p, x**2),
    "no example": lambda p, x: p["kernel"] @ p["bias"],
    "checkpoint": lambda p, x: jax.checkpoint(jnp.tanh)(layer(p, x)),
}


def check(function, params, batch, dtype):
    def plain(params):
        return jnp.mean(jax.vmap(function, (None, 0))(params, batch) ** 2)

    value, grad = jax.jit(jax.value_and_grad(ox.least_squares(function)))(params, batch)
    expected_value, expected_grad = jax.jit(jax.value_and_grad(plain))(params)
    assert value.dtype == dtype
    assert relative_error(value, expected_value) < TOLERANCE[dtype]
    assert relative_error(grad, expected_grad) < TOLERANCE[dtype]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_function_gives_what_vmap_does(name):
    check(FUNCTIONS[name], random_tree(SHAPES), random_tree((COUNT, 3), seed=1), np.float32)


@pytest.mark.thorough
@pytest.mark.parametrize("name", models.FACTORED | models.UNFACTORED)
def test_any_model_gives_what_vmap_does(name, x64):
    function, params, shapes = (models.FACTORED | models.UNFACTORED)[name](np.float64)
    batch = random_tree([(COUNT, *shape) for shape in shapes], np.float64, 1)
    check(function, params, batch, np.float64)


def test_a_solver_with_its_own_derivative_gets_the_examples_first():
    def decayed(p, x):
        return odeint(lambda u, t: -u, layer(p, x), jnp.array([0.0, 1.0]))[-1]

    params, x = random_tree(SHAPES), random_tree((COUNT, 3), seed=1)
    loss = ox.least_squares(decayed)
    assert f"[5,{COUNT}]" not in str(jax.make_jaxpr(loss)(params, x))
    expected = jax.grad(lambda p: jnp.mean((layer(p, x) / np.e) ** 2))(params)
    assert relative_error(jax.grad(loss)(params, x), expected) < 1e-4


def test_examples_may_hold_keys():
    def noisy(p, example):
        return layer(p, example[0]) * jax.random.bernoulli(example[1], 0.5, (5,))

    batch = random_tree((COUNT, 3), seed=1), jax.random.split(jax.random.key(0), COUNT)
    check(noisy, random_tree(SHAPES), batch, np.float32)


def test_a_classifier_trains_as_on_a_plain_loss(x64):
    params, x = random_tree(SHAPES, np.float64), random_tree((COUNT, 3), np.float64, 1)
    del params["table"]
    batch, entropy = (x, np.arange(COUNT) % 5), optax.softmax_cross_entropy_with_integer_labels
    result = ox.minimize(ox.supervised(layer, entropy), params, batch=batch)
    grad = jax.grad(lambda p: jnp.mean(entropy(layer(p, x), batch[1])))(result.params)
    assert optax.tree.norm(grad) < 1e-8


@pytest.mark.parametrize(("width", "shape"), [(5, f"[5,{COUNT}]"), (64, f"[{COUNT},64]")])
def test_only_narrow_layers_have_the_examples_last(width, shape):
    loss = ox.least_squares(lambda kernel, x: jnp.tanh(x @ kernel))
    program = jax.make_jaxpr(loss)(jnp.ones((3, width)), jnp.ones((COUNT, 3)))
    assert f"{shape} = tanh" in str(program)


def test_float32_stays_float32_where_float64_is_on(x64):
    def scaled(p, x):
        return jnp.maximum(2.5 * layer(p, x) + 1, 0) / 3

    check(scaled, random_tree(SHAPES), random_tree((COUNT, 3), seed=1), np.float32)
