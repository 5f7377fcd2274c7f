import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optax_ext as ox
from optax_ext.flax import MLP
from tests.first_order import formulas
from tests.helpers import flat, random_tree, train

RULES = [
    *((name, {}) for name in ["sgd", "momentum", "rmsprop", "adam", "nadam", "adamax"]),
    ("momentum", {"momentum": 0.25}),
    ("adam", {"eps": 0, "eps_root": 1e-3}),
    ("adagrad", {}),
    ("adagrad", {"power": 1.5, "eps": 0.1, "initial_accumulator_value": 0.5}),
    ("adagrad", {"power": 1, "gain": lambda total: 1 / (total + 0.1)}),
    ("adagrad", {"gain": lambda total: jnp.exp(-total)}),
    ("adadelta", {}),
    ("adadelta", {"rho": 0.5, "initial_rms": 0.1}),
    *(("lp_adam", {"p": p}) for p in (1, 2, 3.5, 100)),
    *(("rprop", {"variant": v}) for v in ("irprop-", "irprop+", "rprop-", "rprop+")),
    ("rprop", {"min_step_size": 0.02, "max_step_size": 0.15}),
    ("sign_streak", {}),
    ("sign_streak", {"patience": 3}),
    ("delta_bar_delta", {}),
    ("delta_bar_delta", {"kappa": 0.03, "phi": 0.5, "theta": 0.4}),
    ("super_sab", {}),
]


def label(rule):
    return " ".join(
        [rule[0], *(f"{key}={getattr(v, '__name__', v)}" for key, v in rule[1].items())]
    )


def respond(optimizer, gradients, values=None):
    """The updates for a given row of gradients."""
    gradients = jnp.asarray(gradients, float)
    values = jnp.zeros(len(gradients)) if values is None else values

    def step(state, signal):
        updates, state = optimizer.update(signal[0], state, signal[0], value=signal[1])
        return state, updates

    return np.asarray(jax.lax.scan(step, optimizer.init(gradients[0]), (gradients, values))[1])


def signals(seed):
    """Columns with runs of one sign, flips and zeros, at very different sizes."""
    rng = np.random.default_rng(seed)
    waves = np.sin(np.arange(80)[:, None] / [9, 3, 0.4, 5, 5]) + rng.uniform(-0.5, 0.5, (80, 5))
    return waves * (rng.uniform(size=(80, 5)) > 0.1) * [1, 1, 1, 1e-4, 1e3], rng.normal(size=80)


def decaying(count):
    return 0.1 / (1 + count / jnp.asarray(20, float))


@pytest.mark.parametrize("schedule", [False, True], ids=["constant", "schedule"])
@pytest.mark.parametrize("rule", RULES, ids=label)
def test_each_rule_follows_its_formula(rule, schedule, dtype):
    (name, settings), (gradients, values) = rule, signals(0)
    optimizer = getattr(ox, name)(decaying if schedule else 0.1, **settings)
    rates = 0.1 / (1 + schedule * np.arange(80) / 20)
    settings = settings | ({"values": values} if name == "rprop" else {})
    for actual, column in zip(respond(optimizer, gradients, values).T, gradients.T, strict=True):
        expected = np.array(list(getattr(formulas, name)(column, rates, **settings)))
        margin = 3e-5 if dtype is np.float32 else 1e-12
        assert actual == pytest.approx(
            expected, rel=margin, abs=margin * np.abs(expected).max() / 10
        )


@pytest.mark.parametrize(
    ("variant", "steps"),
    [
        ({}, [-0.1, -0.12, 0, 0.06]),
        ({"variant": "rprop-"}, [-0.1, -0.12, 0.06, 0.072]),
        ({"variant": "rprop+"}, [-0.1, -0.12, 0.12, 0.06]),
    ],
)
@pytest.mark.parametrize("size", [1.0, 1e-30])
def test_rprop_is_the_published_rule(variant, steps, size):
    assert respond(ox.rprop(0.1, **variant), size * np.array([1, 1, -1, -1])) == pytest.approx(
        steps
    )


def test_adadelta_cold_and_warm():
    assert respond(ox.adadelta(), [1]) == pytest.approx([-0.003162], abs=1e-6)
    assert respond(ox.adadelta(initial_rms=0.1), [1]) == pytest.approx([-0.316242], abs=1e-6)


EQUIVALENTS = {
    "p=2 is Adam": (ox.lp_adam(0.1, 2, b2=0.99), optax.adam(0.1, b2=0.99**2)),
    "p=inf is Adamax": (ox.lp_adam(0.1, math.inf, eps=1e-30), optax.adamax(0.1, eps=1e-30)),
    "traced p": (optax.inject_hyperparams(ox.lp_adam)(0.1, math.inf), ox.lp_adam(0.1, math.inf)),
    "Optax's Adagrad": (ox.adagrad(0.1, initial_accumulator_value=0.1), optax.adagrad(0.1)),
    "Optax's Adadelta": (ox.adadelta(), optax.adadelta(1.0)),
    "momentum at a constant rate": (ox.momentum(0.1), optax.sgd(0.1, momentum=0.9)),
    "momentum with 1 − γ": (
        ox.momentum(0.01),
        optax.chain(optax.ema(0.9, debias=False), optax.sgd(0.1)),
    ),
    "a rate for each": (optax.chain(ox.scale_by_super_sab(1.0), optax.sgd(0.1)), ox.super_sab(0.1)),
}


@pytest.mark.parametrize("name", EQUIVALENTS)
def test_equivalences(name, x64):
    ours, other = (respond(optimizer, signals(1)[0]) for optimizer in EQUIVALENTS[name])
    assert ours == pytest.approx(other, rel=1e-9, abs=1e-12)


@given(power=st.integers(-30, 30))
def test_a_high_power_neither_overflows_nor_underflows(power):
    gradients, optimizer = np.vstack([np.zeros(5), signals(2)[0]]), ox.lp_adam(0.1, 100, eps=0.0)
    plain = respond(optimizer, gradients)
    assert np.abs(plain).max() > 0.05
    assert respond(optimizer, 10.0**power * gradients) == pytest.approx(plain, abs=1e-5)


def bumpy(w):
    return jnp.sum(w**2 + jnp.sin(3 * w))


@pytest.mark.parametrize("is_given", [True, False], ids=["grad given", "grad left out"])
@pytest.mark.parametrize(
    ("points", "weights"),
    [
        ((1.0,), None),
        ((1 / 3, 2 / 3, 1), None),
        ((1 / 2, 3 / 4, 1), (1, 2, 4)),
        ((0.25, 0.5, 0.75, 1), None),
    ],
)
def test_nesterov_looks_ahead(points, weights, is_given, dtype):
    optimizer, w, v = ox.nesterov(decaying, 0.8, points, weights), np.array([2.0, -1.0]), 0
    state = optimizer.init(w)
    for t in range(25):
        grad = jax.grad(bumpy)(w)
        step, state = optimizer.update(
            grad, state, w, value_fn=bumpy, grad=grad if is_given else None
        )
        ahead = w - 0.8 * np.outer(points, v + np.zeros(2))
        v = 0.8 * v + 0.1 / (1 + t / 20) * np.average(2 * ahead + 3 * np.cos(3 * ahead), 0, weights)
        assert step == pytest.approx(-v, abs=float(100 * np.finfo(dtype).eps))
        w = w - v


def test_nesterov_obeys_earlier_links():
    start = {"a": 2.0, "b": 1.0}

    def end(*links):
        return train(lambda p: bumpy(p["a"] * p["b"]), optax.chain(*links), start, 6)[0][-1]

    halved = end(optax.scale(0.5), ox.nesterov(0.1))
    assert flat(halved) == pytest.approx(flat(end(ox.nesterov(0.05))), rel=1e-4)
    alone = train(bumpy, ox.nesterov(0.1), 2.0, 6)[0][-1]
    frozen = end(optax.freeze({"a": False, "b": True}), ox.nesterov(0.1))
    assert frozen == {"a": pytest.approx(float(alone), rel=1e-4), "b": 1}


def test_bold_driver_follows_its_rule(dtype):
    def loss(w):
        return w[0] ** 2 + 10 * w[1] ** 2

    w, rate, outcomes = np.array([30.0, 1.0]), 0.5, set()
    path, _ = train(loss, ox.bold_driver(rate), w.astype(dtype), 40)
    for actual in path[1:]:
        trial = w - rate * np.array([2, 20]) * w
        factor = 1.05 if loss(trial) < loss(w) else 1 if loss(trial) <= 1.04 * loss(w) else 0.7
        w, rate = w if factor == 0.7 else trial, rate * factor
        outcomes.add(factor)
        assert actual == pytest.approx(w, rel=float(1000 * np.finfo(dtype).eps))
    assert outcomes == {1.05, 1, 0.7}


def test_pulses_multiply_a_schedule():
    schedule = ox.pulsed(optax.linear_schedule(8.0, 0.0, 8), period=4, width=2, factor=10.0)
    assert [schedule(count) for count in range(7)] == pytest.approx([8, 7, 60, 50, 4, 3, 20])


def test_a_rate_of_zero_in_a_warm_up_does_no_harm():
    steps = respond(ox.rprop(optax.linear_schedule(0.0, 0.2, 2)), [1, 1, 1, 1])
    assert steps == pytest.approx([0, -0.12, -0.288, -0.3456])


NAMES = sorted({name for name, _ in RULES} | {"nesterov", "bold_driver"})
PER_WEIGHT = ["rprop", "sign_streak", "delta_bar_delta", "super_sab", "adagrad"]


@pytest.mark.parametrize("name", NAMES)
def test_each_rule_trains_the_flax_mlp_in_a_chain(name):
    model, x = MLP([16, 1]), random_tree((64, 2))
    batch, params = (x, jnp.sin(x[:, :1]) * x[:, 1:]), model.init(jax.random.key(0), x[0])
    loss = ox.least_squares(lambda p, e: model.apply(p, e[0]) - e[1])
    rate = {"adadelta": 1.0, "sgd": 0.1, "adagrad": 0.1}.get(name, 0.02)
    rule = getattr(ox, name)(rate, **({"p": 3} if name == "lp_adam" else {}))
    path, _ = train(loss, optax.chain(optax.clip_by_global_norm(1.0), rule), params, 500, batch)
    assert loss(path[-1], batch) < loss(params, batch) / 10


def rule_named(name):
    return getattr(ox, name)(decaying, **({"p": 3} if name == "lp_adam" else {}))


@pytest.mark.parametrize("name", [*NAMES, "soap"])
def test_optax_finds_the_weights_in_the_state(name):
    optimizer, params = rule_named(name), {"a": jnp.ones((2, 3)), "b": jnp.ones(4)}
    state = optimizer.init(params)
    labels = optax.tree_map_params(
        optimizer, lambda _, x: x, state, {"a": "a", "b": "b"}, transform_non_params=lambda _: None
    )
    copies = {"sgd": 0, "bold_driver": 0, "adadelta": 2, "soap": 2}.get(name, 1 + ("adam" in name))
    assert jax.tree.leaves(labels) == ["a", "b"] * copies
    same = optax.tree_map_params(optimizer, jnp.copy, state)
    assert jax.tree.structure(same) == jax.tree.structure(state)


@pytest.mark.parametrize(
    "rule", [("rprop", {"variant": "rprop+"}), *((name, {}) for name in PER_WEIGHT)], ids=label
)
def test_a_nan_stays_with_its_weight(rule):
    optimizer, (gradients, values) = getattr(ox, rule[0])(0.1, **rule[1]), signals(0)
    gradients[3, 0] = np.nan
    expected = respond(optimizer, gradients[:, 1:], values)
    assert respond(optimizer, gradients, values)[:, 1:] == pytest.approx(expected, rel=1e-4)


def test_a_nan_stays_with_its_weight_under_nesterov():
    optimizer, w = ox.nesterov(0.1), jnp.ones(3)
    grad = (2 * w).at[0].set(jnp.nan)
    step, _ = optimizer.update(grad / 2, optimizer.init(w), w, grad=grad, value_fn=lambda w: w @ w)
    assert step[1:] == pytest.approx(-0.1)


def test_partitions_take_different_rules():
    optimizer = optax.partition({"a": ox.rprop(0.5), "b": ox.momentum(0.1)}, {"a": "a", "b": "b"})
    path, _ = train(lambda p: p["a"] + p["b"], optimizer, {"a": 0.0, "b": 0.0}, 2)
    assert flat(path[-1]) == pytest.approx([-1.1, -0.29])


@pytest.mark.parametrize(
    ("factory", "name", "value"),
    [
        (ox.momentum, "momentum", 1.0),
        (ox.sgd, "momentum", -0.1),
        (ox.adam, "b2", 1.0),
        (ox.nadam, "b1", 1.5),
        (ox.rmsprop, "decay", 2.0),
        (ox.adadelta, "rho", np.nan),
        (ox.adagrad, "power", 0),
        (ox.adagrad, "gain", 2.0),
        (ox.lp_adam, "p", 0),
        (ox.rprop, "eta_plus", 0.9),
        (ox.rprop, "eta_minus", 1.2),
        (ox.rprop, "variant", "plus"),
        (ox.rprop, "min_step_size", 100.0),
        (ox.sign_streak, "patience", 0),
        (ox.delta_bar_delta, "kappa", -1.0),
        (ox.bold_driver, "tolerated_rise", -0.1),
        (ox.nesterov, "points", ()),
        (ox.nesterov, "weights", (1, 2)),
        (ox.nesterov, "weights", (-1,)),
        (ox.pulsed, "period", 1),
    ],
)
def test_an_argument_out_of_range_is_named(factory, name, value):
    with pytest.raises((TypeError, ValueError), match=f"`{name}`"):
        factory(0.1, **{name: value})


def test_irprop_plus_asks_for_the_value():
    optimizer = ox.rprop(0.1, variant="irprop+")
    with pytest.raises(TypeError, match="Pass `value=`"):
        optimizer.update(1.0, optimizer.init(1.0))
