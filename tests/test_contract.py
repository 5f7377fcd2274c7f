"""What holds for every optimizer. A new one needs a line in `DESCENDING` or `OTHERS`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import optax_ext as ox
from tests.helpers import flat, random_tree, train, training_step

DESCENDING = {
    "levenberg_marquardt": (),
    "bfgs": (),
    "ssbfgs": (),
    "ssbroyden": (),
    "lbfgs": (),
    "one_step_secant": (),
    "conjugate_gradient": (),
    "scaled_conjugate_gradient": (),
    "newton": (),
    "newton_cg": (),
}
OTHERS = {
    "momentum": (0.05,),
    "nesterov": (0.05,),
    "adagrad": (0.1,),
    "adadelta": (10.0,),
    "lp_adam": (0.05, 3),
    "rprop": (0.05,),
    "sign_streak": (0.1,),
    "delta_bar_delta": (0.1,),
    "super_sab": (0.05,),
    "bold_driver": (0.1,),
}
ARGUMENTS = DESCENDING | OTHERS
each_optimizer = pytest.mark.parametrize("name", ARGUMENTS)


def build(name):
    return getattr(ox, name)(*ARGUMENTS[name])


def residual(p, x):
    return jnp.tanh(x @ p["kernel"] + p["bias"]) - jnp.tanh(x[0] - 0.5)


LOSS = ox.least_squares(residual)
BATCH = np.asarray(random_tree((12, 3)))


def start(kernel=np.float32, bias=np.float32):
    return {"kernel": jnp.full(3, 0.1, kernel), "bias": jnp.zeros((), bias), "absent": None}


def types(tree):
    return jax.tree.map(jax.typeof, tree)


@each_optimizer
def test_types_are_kept(name):
    for x64, *dtypes in [
        (False, jnp.float16, jnp.bfloat16),
        (True, "f4", "f4"),
        (True, "f4", "f8"),
    ]:
        with jax.enable_x64(x64):
            optimizer, params = build(name), start(*dtypes)
            state, grad = optimizer.init(params), jax.tree.map(jnp.ones_like, params)

            def update(grad, state, params, optimizer=optimizer):
                return optimizer.update(
                    grad, state, params, value_fn=LOSS, batch=BATCH.astype(float)
                )

            after = jax.jit(update).eval_shape(grad, state, params)
            assert jax.tree.map(jax.typeof, after) == types((params, state))


@each_optimizer
def test_half_precision_goes_downhill(name):
    params = start(jnp.float16, jnp.bfloat16)
    path, state = train(LOSS, build(name), params, 30, BATCH)
    assert LOSS(path[-1], BATCH) < LOSS(params, BATCH) / 4
    assert np.isfinite(flat(state)).all()


@each_optimizer
def test_a_plain_loop_compiles_once_and_resumes_bit_for_bit(name, compilations):
    def step(params, state):
        return training_step(LOSS, build(name))(params, state, BATCH)

    params, state = step(start(), build(name).init(start()))
    compilations.clear()
    for _ in range(3):
        params, state = step(params, state)
    assert not compilations
    restored = serialization.from_bytes(build(name).init(start()), serialization.to_bytes(state))
    assert np.array_equal(flat(step(params, restored)), flat(step(params, state)))


@each_optimizer
def test_the_loss_is_traced_a_few_times_and_the_step_lowers_for_accelerators(name):
    traces = []
    loss = ox.least_squares(lambda p, x: traces.append(None) or residual(p, x))
    step = jax.jit(training_step(loss, build(name)))
    jax.export.export(step, platforms=["cpu", "cuda", "tpu"])(
        start(), build(name).init(start()), BATCH
    )
    assert 1 <= len(traces) <= 2


@each_optimizer
def test_a_fresh_state_shares_no_buffer(name):
    params = start()
    leaves = jax.tree.leaves((params, build(name).init(params)))
    assert len({leaf.unsafe_buffer_pointer() for leaf in leaves}) == len(leaves)


@each_optimizer
def test_wrappers(name):
    static = ["memory_size"] if name == "lbfgs" else []
    injected = optax.inject_hyperparams(getattr(ox, name), static)(*ARGUMENTS[name])
    wrapped = optax.MultiSteps(optax.apply_if_finite(injected, 1), 2)
    path, _ = train(LOSS, wrapped, start(), 6, BATCH)
    params, state = start(), build(name).init(start())
    for _ in range(3):
        params, state = training_step(LOSS, build(name))(params, state, BATCH)
    assert flat(path[-1]) == pytest.approx(flat(params), abs=1e-3)


@pytest.mark.parametrize("name", DESCENDING)
def test_a_nan_batch_costs_that_step_and_no_more(name):
    def run(batches):
        params, state = start(), build(name).init(start())
        for batch in batches:
            params, state = training_step(LOSS, build(name))(params, state, batch)
            assert np.isfinite(flat((params, state))).all()
        return flat(params)

    bad = np.where(np.eye(12, 3), np.nan, BATCH).astype("f")
    assert run([BATCH, BATCH, bad, BATCH, BATCH]) == pytest.approx(run([BATCH] * 4), abs=2e-3)
