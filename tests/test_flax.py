import subprocess
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx, serialization

import optax_ext as ox
from optax_ext.curvature.jacobian import Linearization
from optax_ext.curvature.outer_products import Outer
from optax_ext.flax import MLP, TrainState, nnx_function
from tests.helpers import flat, random_tree, train

WEIGHTS, GRADS = {"w": jnp.ones(2)}, {"w": jnp.array([1.0, 2.0])}
X = random_tree((10, 2))


def square(params, batch):
    return jnp.sum((params["w"] - batch) ** 2)


def spy(calls):
    def update(updates, state, params, **keywords):
        calls.append(keywords)
        return updates, state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def create(tx, cls=TrainState, **fields):
    return cls.create(**{"apply_fn": None, "params": WEIGHTS, "tx": tx} | fields)


def test_grad_is_grads_unless_it_is_given():
    state = create(spy(calls := []))
    state.apply_gradients(grads=GRADS)
    state.apply_gradients(grads=GRADS, grad=WEIGHTS)
    assert calls[0]["grad"] is GRADS
    assert calls[1]["grad"] is WEIGHTS


def test_fields_are_replaced_and_other_keywords_are_passed_on():
    class Extended(TrainState):
        batch_stats: Any
        context: Any

    state = create(spy(calls := []), Extended, batch_stats=0, context=0)
    after = state.apply_gradients(grads=GRADS, batch_stats=1, context=2, epoch=3)
    assert (type(after), after.batch_stats, after.context, after.step) == (Extended, 1, 2, 1)
    assert calls == [{"grad": GRADS, "context": 2, "epoch": 3}]
    assert after.tx is state.tx
    assert state.apply_gradients(grads=GRADS, tx=(other := optax.identity())).tx is other


def test_a_rule_that_takes_no_keywords_gets_none():
    state = create(optax.scale(-0.5))
    state = state.apply_gradients(grads=GRADS, value=1.0, value_fn=square, batch=X)
    assert state.params["w"].tolist() == [0.5, 0]


@pytest.mark.parametrize(
    "tx", [optax.lbfgs(), optax.MultiSteps(ox.lbfgs(), 1)], ids=["optax.lbfgs", "MultiSteps"]
)
def test_a_saved_train_state_takes_the_steps_of_a_plain_loop(tx):
    @jax.jit
    def step(state):
        value, grads = jax.value_and_grad(square)(state.params, X)
        return state.apply_gradients(grads=grads, value=value, value_fn=square, batch=X)

    state = serialization.from_bytes(create(tx), serialization.to_bytes(step(create(tx))))
    assert flat(step(state).params) == pytest.approx(flat(train(square, tx, WEIGHTS, 2, X)[0][-1]))


def test_fp8_scales_are_overwritten_as_in_flax():
    scales = linen.fp8_ops.OVERWRITE_WITH_GRADIENT
    state = create(spy(calls := []), params={"params": WEIGHTS, scales: 1.0})
    state = state.apply_gradients(grads={"params": GRADS, scales: 7.0})
    assert state.params[scales] == 7
    assert calls[0]["grad"] is GRADS


@pytest.fixture
def model():
    """In evaluation mode, with statistics that differ from the initial ones."""
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(2, 16, rngs=rngs),
        nnx.BatchNorm(16, momentum=0.5, rngs=rngs),
        jnp.tanh,
        nnx.Dropout(0.25, rngs=rngs),
        nnx.Linear(16, 1, rngs=rngs),
    )
    model(X)
    model.eval()
    return model


def error(model, x):
    return model(x) - x[0] * x[1]


def mean_square(model):
    return jnp.mean((model(X)[:, 0] - X[:, 0] * X[:, 1]) ** 2)


LAST_LAYER = nnx.All(nnx.Param, nnx.PathContains(4))


@pytest.mark.parametrize("wrt", [nnx.Param, LAST_LAYER], ids=["all", "last layer"])
def test_minimize_trains_the_chosen_variables_of_an_nnx_model(model, wrt):
    def others():
        return flat(nnx.state(model, nnx.All(nnx.Not(wrt), nnx.Not(nnx.RngKey))))

    before, loss = others(), ox.least_squares(nnx_function(error, model))
    result = ox.minimize(loss, nnx.state(model, wrt), batch=X, target=1e-6)
    nnx.update(model, result.params)
    assert mean_square(model) < 2e-6
    assert np.array_equal(others(), before)


def test_a_whole_nnx_model_is_weights_unless_it_has_random_streams(model):
    loss = ox.least_squares(lambda model, x: model(x) - (2 * x[0] - x[1] + 3))
    trained = ox.minimize(loss, nnx.Linear(2, 1, rngs=nnx.Rngs(0)), batch=X).params
    assert flat(trained) == pytest.approx([3, 2, -1], rel=1e-5)
    with pytest.raises(TypeError, match=r"rngs.*must be floating-point"):
        ox.minimize(loss, model, batch=X)


def test_nnx_optimizer_trains_a_part_of_a_model(model):
    optimizer = nnx.Optimizer(model, ox.levenberg_marquardt(), wrt=LAST_LAYER)
    first = flat(model.layers[0])

    @nnx.jit
    def step(model, optimizer):
        loss = ox.least_squares(nnx_function(error, model))
        grad = jax.grad(loss)(nnx.state(model, optimizer.wrt), X)
        optimizer.update(model, grad, value_fn=loss, batch=X)

    for _ in range(20):
        step(model, optimizer)
    assert mean_square(model) < 1e-6
    assert np.array_equal(flat(model.layers[0]), first)


def test_nnx_dropout_keeps_its_mask_until_the_model_moves_on(model):
    model.train()
    params, loss = nnx.state(model, nnx.Param), nnx_function(mean_square, model)
    value = loss(params)
    assert jax.jit(loss)(params) == pytest.approx(float(value))
    assert mean_square(model) == value  # This call draws from the model's own stream.
    assert loss(params) == value != nnx_function(mean_square, model)(params)
    nnx.reseed(model, default=1)
    assert nnx_function(mean_square, model)(params) != value


@pytest.mark.thorough
def test_nnx_dropout_works_for_one_example_at_a_time(model):
    model.layers[3].train()
    loss = ox.least_squares(nnx_function(error, model))
    result = ox.minimize(loss, nnx.state(model, nnx.Param), batch=X, target=1e-6)
    assert result.status is ox.Status.TARGET_REACHED


def test_an_nnx_function_keeps_its_other_arguments(model):
    def scaled(model, batch, context=1.0):
        return context * jnp.sum(model(batch) ** 2)

    params, loss = nnx.state(model, nnx.Param), nnx_function(scaled, model)
    result = ox.minimize(loss, params, ox.sgd(0.0), batch=X, context=3.0, max_steps=0)
    assert result.value == pytest.approx(float(scaled(model, X, 3.0)), rel=1e-5)


def test_wrapping_a_changed_nnx_model_compiles_nothing(model, compilations):
    def value():
        return ox.least_squares(nnx_function(error, model))(nnx.state(model, nnx.Param), X)

    before = value()
    model.layers[1].mean[...] += 1
    compilations.clear()
    after = value()
    assert not compilations
    assert before != after == pytest.approx(float(mean_square(model)))


def test_nnx_kernels_stay_factored(model):
    terms = list(ox.least_squares(nnx_function(error, model)).bind(X).values())
    params = nnx.state(model, nnx.Param)
    (blocks,) = jax.eval_shape(lambda p: Linearization(terms, p, "auto").blocks_at(p), params)
    assert isinstance(blocks[np.argmax([leaf.size for leaf in jax.tree.leaves(params)])], Outer)


def test_importing_loads_no_extra_and_linen_needs_no_nnx():
    code = """
import sys, optax_ext
print({'flax', 'matplotlib', 'sklearn'} & set(sys.modules))
import optax_ext.flax
print('flax.nnx' in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split() == ["set()", "False"]


def test_the_mlp_predicts_at_the_precision_of_its_training():
    model = MLP([4, 1])
    params = jax.eval_shape(model.init, jax.random.key(0), X)
    program = jax.export.export(jax.jit(model.apply), platforms=["tpu"])(params, X).mlir_module()
    products = [line for line in program.splitlines() if "dot_general" in line and " = " in line]
    assert ["HIGHEST" in line for line in products if "stablehlo" in line] == [True, True]
