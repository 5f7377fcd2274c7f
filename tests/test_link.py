"""What the loop and the methods may assume of each other."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from optax_ext.link import declaration
from tests.helpers import flat


@pytest.mark.parametrize("inner", [optax.lbfgs(), ox.lbfgs()], ids=["optax", "ours"])
def test_a_wrapper_that_changes_the_step_is_not_believed(inner):
    def update(updates, state, params, **keywords):
        updates, state = inner.update(updates, state, params, **keywords)
        return jnp.clip(params + updates, -1, 1) - params, state

    result = ox.minimize(
        lambda w: jnp.sum((w - 3) ** 2), np.zeros(2), inner._replace(update=update), target=1e-6
    )
    assert (result.status, result.value) == (ox.Status.STALLED, 8)


def saddle(p):
    return (p["x"] - 0.3) ** 2 - p["y"] ** 2 + p["y"] ** 4


@pytest.mark.parametrize(
    ("optimizer", "loss", "lowest"),
    [
        (ox.newton(), saddle, -0.25),
        (
            ox.levenberg_marquardt(),
            ox.least_squares(lambda p: (p["x"] + p["y"] - 1, p["x"] - 3)),
            0,
        ),
    ],
    ids=["newton", "lm"],
)
def test_the_step_is_the_same_whether_grad_is_passed_copied_or_left_out(optimizer, loss, lowest):
    params = {"x": jnp.float32(1), "y": jnp.float32(0)}
    state = optimizer.init(params)
    assert jax.grad(loss)(params)["y"] == 0
    for _ in range(8):
        grad = jax.grad(loss)(params)
        ways = [{"grad": grad}, {"grad": jax.tree.map(jnp.copy, grad)}, {}]
        (step, after), *others = (
            optimizer.update(grad, state, params, value_fn=loss, **way) for way in ways
        )
        for other, _ in others:
            assert flat(other) == pytest.approx(flat(step), abs=1e-6)
        params, state = optax.apply_updates(params, step), after
    assert loss(params) == pytest.approx(lowest, abs=1e-6)


@pytest.mark.parametrize(
    ("optimizer", "patience", "has_descent_test"),
    [
        (optax.adam(0.1), 500, False),
        (optax.lbfgs(), 50, False),
        (ox.gauss_newton(), 50, False),
        (ox.scaled_conjugate_gradient(), 50, True),
        (
            optax.chain(optax.clip(1.0), ox.freeze(ox.bayesian_levenberg_marquardt(), False)),
            6,
            True,
        ),
    ],
)
def test_a_declaration_passes_through_wrappers(optimizer, patience, has_descent_test):
    declared = declaration(jax.eval_shape(optimizer.init, jnp.ones(2)))
    assert (declared.patience, declared.accepted is not None) == (patience, has_descent_test)


def test_a_state_declares_nothing_by_the_names_of_its_fields():
    assert declaration({"accepted": jnp.bool(False), "value": 0.0}).accepted is None


@jax.custom_jvp
def sine(x):
    return jnp.sin(x)


@sine.defjvp
def _(primals, tangents):
    slope = jax.pure_callback(np.cos, primals[0], primals[0], vmap_method="broadcast_all")
    return sine(*primals), slope * tangents[0]


@pytest.mark.parametrize(
    "optimizer",
    [optax.adam(0.05), ox.levenberg_marquardt(), ox.newton()],
    ids=["adam", "lm", "newton"],
)
def test_a_rule_without_a_second_derivative_trains(optimizer):
    result = ox.minimize(ox.least_squares(lambda w: sine(w) - 0.5), 0.1, optimizer)
    assert (result.status, result.params) == (ox.Status.CONVERGED, pytest.approx(np.pi / 6, 1e-4))


def test_sam_trains():
    optimizer = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01))
    assert ox.minimize(jnp.square, 3.0, optimizer).value < 1e-6


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lookahead(optax.sgd(0.1), 5, 0.5),
        optax.contrib.sophia(0.1),
        optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01), opaque_mode=True),
    ],
    ids=["lookahead", "sophia", "opaque sam"],
)
def test_an_optimizer_with_a_protocol_of_its_own_is_refused(optimizer):
    with pytest.raises((TypeError, ValueError), match="needs a training loop of your own"):
        ox.minimize(jnp.square, 3.0, optimizer)


def test_a_replaced_init_is_used():
    plain = ox.levenberg_marquardt()
    damped = plain._replace(init=lambda w: plain.init(w)._replace(damping=jnp.float32(3)))
    result = ox.minimize(ox.least_squares(lambda w: w - 1), 0.0, damped, max_steps=1)
    assert result.params == pytest.approx(1 / (1 + 3))
