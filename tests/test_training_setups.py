"""Levenberg-Marquardt in the loops, wrappers and types that users bring."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint
import pytest
from flax import serialization

import optax_ext as ox
from tests import models
from tests.helpers import (
    ROSENBROCK_START,
    flat,
    random_tree,
    rosenbrock_residuals,
    train,
    training_step,
)

LM = ox.levenberg_marquardt()
ROSENBROCK = ox.least_squares(rosenbrock_residuals)

WRAPPED = {
    "chain": optax.chain(optax.zero_nans(), LM),
    "clipped": optax.chain(optax.clip_by_global_norm(1), LM),
    "inject_hyperparams": optax.inject_hyperparams(ox.levenberg_marquardt)(initial_damping=0.1),
    "MultiSteps": optax.MultiSteps(LM, 3),
    "apply_if_finite": optax.apply_if_finite(LM, 1),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_wrappers(name):
    result = ox.minimize(ROSENBROCK, ROSENBROCK_START, WRAPPED[name], max_steps=2000)
    assert result.params == pytest.approx([1, 1], abs=1e-5)
    assert np.all(np.diff(result.history.value) <= 0)


@pytest.mark.parametrize(
    ("function", "a"),
    [
        (lambda p: p["a"] + p["b"] - 3, 2),
        (lambda p: (p["a"] - 3, p["b"]), 3),
        (lambda p: (p["a"] - p["b"], p["a"] - 3), 2),
    ],
    ids=["coupled", "separate", "zero gradient at the start"],
)
def test_a_frozen_leaf_stays(function, a):
    optimizer = optax.chain(optax.freeze({"a": False, "b": True}), LM)
    path, _ = train(ox.least_squares(function), optimizer, {"a": 1.0, "b": 1.0}, 4)
    assert path[-1] == {"a": pytest.approx(a), "b": 1}


def test_value_and_grad_may_be_left_out_and_unknown_keywords_are_ignored(x64):
    params = jnp.array(ROSENBROCK_START)
    updates, _ = LM.update(
        jax.grad(ROSENBROCK)(params), LM.init(params), params, value_fn=ROSENBROCK, epoch="first"
    )
    assert params + updates == pytest.approx(
        flat(train(ROSENBROCK, LM, params, 1)[0][1]), rel=1e-12
    )


def test_nnx_optimizer():
    nnx = models.import_nnx()
    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    optimizer, graph = nnx.Optimizer(model, LM, wrt=nnx.Param), nnx.graphdef(model)
    loss = ox.least_squares(lambda p, x: nnx.merge(graph, p)(x) - (2 * x[0] - x[1] + 3))

    @nnx.jit
    def step(model, optimizer, batch):
        grad = jax.grad(loss)(nnx.state(model), batch)
        optimizer.update(model, grad, value_fn=loss, batch=batch)

    for _ in range(4):
        step(model, optimizer, random_tree((10, 2)))
    assert flat(nnx.state(model)) == pytest.approx([3, 2, -1], rel=1e-5)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("count", [3, 30], ids=["wide", "tall"])
@pytest.mark.parametrize("types", ["float16 float16", "bfloat16 float32", "float32 float"])
def test_types_are_kept(types, count, x64):
    with jax.enable_x64(x64):
        kernel, bias = (float if name == "float" else name for name in types.split())
        params = {"kernel": jnp.full((3, 3), 0.1, kernel), "bias": jnp.zeros(3, bias)}
        loss = ox.least_squares(lambda p, x: jnp.sum(x @ p["kernel"] + p["bias"]) - x[0] - 1)
        batch = random_tree((count, 3), kernel)
        path, state = train(loss, LM, params, 5, batch)
        assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, LM.init(params))
        assert jax.tree.map(jax.typeof, path[-1]) == jax.tree.map(jax.typeof, params)
        assert loss(path[-1], batch) < 1e-3 * loss(params, batch)


def test_float32_weights_with_float64_data(x64):
    function, params, shapes = models.linen_mlp(np.float32)
    batch = random_tree([(20, *shape) for shape in shapes], np.float64)
    result = ox.minimize(
        ox.least_squares(lambda p, e: function(p, e), 1e-12), params, batch=batch, max_steps=60
    )
    assert result.value < 1e-9
    assert {leaf.dtype for leaf in jax.tree.leaves(result.params)} == {np.dtype("float32")}


def test_a_plain_python_loop_compiles_once(compilations):
    loss = ox.least_squares(lambda x: jnp.exp(x) - 2)
    params, state = jnp.asarray(3.0), LM.init(3.0)
    for index in range(4):
        grad = jax.grad(loss)(params)
        compilations.clear()
        optimizer = ox.levenberg_marquardt()
        updates, state = optimizer.update(grad, state, params, grad=grad, value_fn=loss)
        assert bool(compilations) == (index == 0)
        params = optax.apply_updates(params, updates)


def test_the_residual_function_is_traced_at_most_twice():
    traces = []

    def residuals(w, x):
        traces.append(None)
        return jnp.tanh(w * x) - 0.5

    train(ox.least_squares(residuals), LM, jnp.ones(2), 3, np.arange(5.0))
    assert 1 <= len(traces) <= 2


def test_a_fresh_state_can_be_donated():
    params = jnp.array(ROSENBROCK_START)
    step = jax.jit(training_step(ROSENBROCK, LM), donate_argnums=(0, 1))
    assert step(params, LM.init(params))[1].accepted


@pytest.mark.parametrize("store", ["flax", "orbax"])
def test_a_restored_state_goes_on_bit_for_bit(store, tmp_path):
    start = jnp.array(ROSENBROCK_START)
    path, state = train(ROSENBROCK, LM, start, 3)
    if store == "flax":
        state = serialization.from_bytes(LM.init(start), serialization.to_bytes(state))
    else:
        with orbax.checkpoint.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "state", state)
            checkpointer.wait_until_finished()
            state = checkpointer.restore(tmp_path / "state", LM.init(start))
    resumed, _ = jax.jit(training_step(ROSENBROCK, LM))(path[-1], state)
    assert np.array_equal(resumed, train(ROSENBROCK, LM, start, 4)[0][-1])


@pytest.mark.parametrize("count", [5, 3000], ids=["wide", "tall"])
def test_the_step_lowers_for_accelerators_with_full_precision(count):
    function, params, shapes = models.linen_mlp(np.float32)
    batch = random_tree([(count, *shape) for shape in shapes])
    step = jax.jit(training_step(ox.least_squares(function), LM))
    exported = jax.export.export(step, platforms=["cpu", "cuda", "tpu"])(
        params, LM.init(params), batch
    )
    products = [
        line for line in exported.mlir_module().splitlines() if "stablehlo.dot_general" in line
    ]
    assert products
    assert all("HIGHEST" in line for line in products)


def test_importing_loads_no_extra():
    code = "import sys, optax_ext; print({'flax', 'matplotlib', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
