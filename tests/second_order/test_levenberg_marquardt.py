"""What is special to Levenberg-Marquardt. What holds for all methods is in `contract/`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from hypothesis import example, given
from hypothesis import strategies as st

import optax_ext as ox
from optax_ext.vectors import norm
from tests import models
from tests.helpers import ROSENBROCK_START, doubled, flat, random_tree, rosenbrock_residuals, train

LM = ox.levenberg_marquardt()
ROSENBROCK = ox.least_squares(rosenbrock_residuals)
DECAY = ox.least_squares(lambda w, e: w[0] * jnp.exp(-w[1] * e[0]) + w[2] - e[1])


def noisy_decay(seed=0):
    t = np.linspace(0, 4, 50)
    return t, 2 * np.exp(-1.5 * t) + 0.5 + 0.1 * np.random.default_rng(seed).normal(size=50)


def test_the_damping_follows_a_trace_computed_by_hand(x64):
    # For r = x − 5 the step is (5 − x) / (1 + μ) and the gain ratio is 1, so μ falls by 3.
    path, state = train(ox.least_squares(lambda x: x - 5), ox.levenberg_marquardt(1.0), 0.0, 3)
    assert flat(path) == pytest.approx([0, 2.5, 4.375, 4.9375], rel=1e-14)
    assert (state.damping, state.gain_ratio) == pytest.approx((1 / 27, 1), rel=1e-12)


def test_the_scale_of_the_loss_does_not_matter_without_acceleration(dtype):
    loss = ox.least_squares(lambda w, c: c**0.5 * jnp.stack(rosenbrock_residuals(w)))
    for scale in (1e-8, 1e-4, 1.0, 1e8):
        optimizer = ox.levenberg_marquardt(geodesic=False)
        result = ox.minimize(loss, ROSENBROCK_START, optimizer, context=scale)
        assert result.params == pytest.approx([1, 1], abs=1e-5)
        assert result.status == ox.Status.CONVERGED


def test_a_start_at_the_optimum_does_not_move(dtype):
    path, state = train(ROSENBROCK, LM, np.ones(2, dtype), 3)
    assert np.array_equal(path, np.ones((4, 2)))
    assert not state.accepted


@pytest.mark.parametrize(
    ("loss", "start", "batch"), [(ROSENBROCK, [-1.2, 1], None), (DECAY, [1, 1, 1], noisy_decay())]
)
def test_nothing_moves_past_convergence(loss, start, batch, dtype):
    path, state = train(loss, LM, np.array(start, dtype), 360, batch)
    assert np.array_equal(path[60:], [path[-1]] * 301)
    assert np.isfinite(flat(state)).all()


def test_a_noisy_fit_is_accurate_far_beyond_the_rounding_of_the_loss(dtype):
    t, y = noisy_decay()

    def gradient(w):
        decay = np.exp(-w[1] * t)
        return np.stack([decay, -w[0] * t * decay, t**0]) @ (w[0] * decay + w[2] - y)

    expected = scipy.optimize.root(gradient, [2, 1.5, 0.5], tol=1e-15).x
    result = ox.minimize(DECAY, np.ones(3), LM, batch=(t, y))
    assert result.params == pytest.approx(expected, rel=50 * float(np.finfo(dtype).eps))


@given(seed=st.integers(0, 2**31))
@example(seed=83)  # These three end near (−180, 0, 180), where the model's terms cancel.
@example(seed=142)
@example(seed=309)
def test_the_loss_never_rises_beyond_rounding(seed, dtype):
    start, batch = np.random.default_rng(seed).uniform(-1, 3, size=3), noisy_decay(seed)
    history = ox.minimize(DECAY, start, LM, batch=batch, max_steps=60, monitor=jnp.asarray).history
    height, rate, level = history.monitor.astype(np.longdouble).T[..., None]
    t, y = (column.astype(dtype).astype(np.longdouble) for column in batch)
    decay = height * np.exp(-rate * t)
    residuals = decay + level - y
    # A residual is rounded at the size of its terms, however small their sum is.
    terms = np.abs(decay) * (1 + np.abs(rate * t)) + np.abs(level) + np.abs(y)
    error = np.finfo(dtype).eps * np.mean(2 * np.abs(residuals) * terms, axis=1)
    exact = np.mean(residuals**2, axis=1)
    assert np.all(np.abs(history.value - exact) <= 4 * error)
    assert np.all(np.diff(exact) <= error[:-1])


@pytest.mark.parametrize("count", [30, 100, 3000])
def test_a_mean_comes_to_rest_in_about_ten_steps(count):
    loss = ox.least_squares(lambda w, y: w - y)
    for seed in range(200 if count == 100 else 40):
        numbers = np.random.default_rng(seed).normal(size=count)
        result = ox.minimize(loss, 1.0, batch=numbers)
        assert (result.status, result.steps <= 12) == (ox.Status.CONVERGED, True), seed
        assert result.params == pytest.approx(numbers.mean(), abs=2e-7), seed


@pytest.mark.parametrize("count", [2, 50], ids=["wide", "tall"])
def test_a_nan_batch_costs_one_step_and_leaves_no_trace(count):
    good = tuple(column[:count] for column in noisy_decay())
    (_, params), state = train(DECAY, LM, jnp.ones(3), 1, good)
    bad = (good[0], np.where(np.arange(count) == 1, np.nan, good[1]))
    grad = jax.grad(DECAY)(params, bad)
    updates, after = LM.update(grad, state, params, grad=grad, value_fn=DECAY, batch=bad)
    assert np.array_equal(updates, np.zeros(3))
    assert not after.accepted
    assert after.damping == state.damping
    assert np.isfinite(flat(after)).all()


def test_an_uphill_direction_is_refused():
    path, state = train(
        ROSENBROCK, optax.chain(optax.scale(-1), LM), ROSENBROCK_START.astype("f"), 2
    )
    assert np.array_equal(path[-1], path[0])
    assert not state[1].accepted


def test_a_new_batch_after_convergence_is_fitted_at_once():
    t, y = noisy_decay()
    done = ox.minimize(DECAY, np.ones(3), LM, batch=(t, y))
    again = ox.minimize(DECAY, done.params, LM, batch=(t, y + 1), state=done.state, max_steps=1)
    assert again.params == pytest.approx(flat(done.params) + np.array([0, 0, 1]), abs=1e-3)


def newton_root(x):
    return jax.lax.while_loop(
        lambda y: jnp.abs(y * y - x) > 1e-6 * x, lambda y: (y + x / y) / 2, x + 1
    )


def _on_host(function, *arguments):
    return jax.pure_callback(function, arguments[0], *arguments, vmap_method="broadcast_all")


@jax.custom_vjp
def foreign_root(x):
    return newton_root(x)


foreign_root.defvjp(lambda x: (newton_root(x),) * 2, lambda y, g: (_on_host(np.divide, g, 2 * y),))


@pytest.mark.parametrize(
    ("function", "solution"),
    [
        (lambda x: jax.jit(doubled)(x) - jnp.arange(3), 0.5),
        (lambda x: foreign_root(x) - 3, 9),
        (lambda x: newton_root(x) - 3, 9),
    ],
    ids=["custom_vjp, many residuals", "rule without derivatives", "while_loop"],
)
def test_models_with_one_mode_of_differentiation(function, solution):
    result = ox.minimize(ox.least_squares(function), 2.0, LM)
    assert result.params == pytest.approx(solution, rel=1e-5)
    assert result.status == ox.Status.CONVERGED


@pytest.mark.thorough
def test_a_wide_network_with_a_custom_vjp_interpolates():
    function, params, shapes = models.linen_mlp(np.float32)
    loss = ox.least_squares(lambda p, e: doubled(function(p, e)), l2=1e-12)
    batch = random_tree([(20, *shape) for shape in shapes])
    assert ox.minimize(loss, params, LM, batch=batch, max_steps=60).value < 1e-9


WRAPPED = {
    "chain": optax.chain(optax.zero_nans(), LM),
    "inject_hyperparams": optax.inject_hyperparams(ox.levenberg_marquardt)(initial_damping=0.1),
    "MultiSteps": optax.MultiSteps(LM, 3),
    "apply_if_finite": optax.apply_if_finite(LM, 1),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_wrappers(name):
    result = ox.minimize(ROSENBROCK, ROSENBROCK_START, WRAPPED[name], max_steps=2000)
    assert result.params == pytest.approx([1, 1], abs=1e-5)
    assert np.all(np.diff(result.history.value) <= 0)


@pytest.mark.thorough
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


def update(params, optimizer=LM, **keywords):
    return optimizer.update(params, LM.init(1.0), params, **keywords)


BAD_CALLS = {
    "`initial_damping` must be a number": lambda: ox.levenberg_marquardt(
        optax.constant_schedule(1)
    ),
    "`jacobian` must be one of": lambda: ox.levenberg_marquardt(jacobian="fwd"),
    "`scaling` must be one of": lambda: ox.levenberg_marquardt(scaling="diagonal"),
    "holds no weights": lambda: LM.update(1.0, LM.init(1.0), value_fn=ROSENBROCK),
    r"ox.least_squares.*jax.jit\(loss\)": lambda: update(1.0, value_fn=jax.jit(ROSENBROCK)),
    "needs residuals": lambda: ox.minimize(lambda x: x**2, 1.0, LM),
    "takes no data": lambda: update(np.ones(2), value_fn=ROSENBROCK, batch=np.ones(3)),
    "no forward mode": lambda: update(
        1.0,
        ox.levenberg_marquardt(jacobian="forward"),
        value_fn=ox.least_squares(lambda x: doubled(x)),
    ),
    "no reverse mode": lambda: update(
        1.0, ox.levenberg_marquardt(jacobian="reverse"), value_fn=ox.least_squares(newton_root)
    ),
    "`cg_steps` must be": lambda: ox.levenberg_marquardt(cg_steps=0),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_CALLS[message]()


@pytest.mark.parametrize("corrections", [0, 1, 2])
def test_corrections_follow_a_trace_computed_by_hand(corrections, x64):
    # For r = eˣ − 0.01 at zero, J and the second derivative are 1, and μ is `initial_damping`.
    damping = 0.1
    velocity = -0.99 / (1 + damping)
    step = velocity - velocity**2 / 2 / (1 + damping)
    for _ in range(corrections):
        if 0.99**2 - (np.exp(step) - 0.01) ** 2 >= 0.95 * (0.99**2 - (0.99 + velocity) ** 2):
            break
        step -= (np.exp(step) - 1 - velocity) / (1 + damping)

    optimizer = ox.levenberg_marquardt(damping, corrections=corrections)
    path, _ = train(ox.least_squares(lambda x: jnp.exp(x) - 0.01), optimizer, 0.0, 1)
    assert path[1] == pytest.approx(step, rel=1e-13)


def test_corrections_save_steps_in_a_curved_valley(x64):
    loss = ox.least_squares(lambda w: (1e4 * (w[1] - jnp.sin(w[0])), w[0] - 10))
    plain, corrected = (
        ox.minimize(loss, np.zeros(2), ox.levenberg_marquardt(corrections=count), target=1e-20)
        for count in (None, 8)
    )
    assert corrected.params == pytest.approx([10, np.sin(10)])
    assert corrected.steps < 0.7 * plain.steps


def test_corrections_need_the_geodesic_step():
    with pytest.raises(ValueError, match="geodesic=False"):
        ox.levenberg_marquardt(geodesic=False, corrections=2)


@pytest.mark.parametrize("count", [100, 5000])
def test_a_failed_factorisation_gets_more_damping_at_any_size(count):
    # The two weights act alike, so float32 cannot factorise with so little damping.
    loss = ox.least_squares(lambda w, x: (w[0] + w[1]) * x - 1)
    optimizer = ox.levenberg_marquardt(1e-12)
    result = ox.minimize(loss, np.zeros(2, "f"), optimizer, batch=np.ones(count, "f"), max_steps=1)
    assert result.value < 1e-6


def test_the_length_of_a_long_vector_of_nans_is_nan():
    assert np.isnan(jax.jit(norm)(jnp.full(5000, jnp.nan)))
