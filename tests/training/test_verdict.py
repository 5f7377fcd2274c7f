"""`CONVERGED` means a minimum."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import optax_ext as ox
from optax_ext import Status
from tests.training import curve_fits

YEARS = np.arange(1990.0, 2021)
NOISE = np.random.default_rng(0).normal(size=200)


def squares(model):
    return ox.least_squares(lambda w, point: model(w, point[0]) - point[1])


def plain(model):
    return lambda w, batch: jnp.mean((model(w, batch[0]) - batch[1]) ** 2)


def judged_at(loss, weights, **options):
    """The result of a run that cannot move."""
    return ox.minimize(loss, np.array(weights, float), optax.set_to_zero(), **options)


PLACES = {
    "inflection": (lambda w: w[0] ** 3 + w[1] ** 2, [0, 0], False),
    "near an inflection": (lambda w: 1 + w[0] ** 3 + w[1] ** 2, [1e-4, 0], False),
    "inflection before a wall": (lambda w: 1 + w[0] ** 3 + w[0] ** 4 + w[1] ** 2, [0, 0], False),
    "oblique inflection": (lambda w: (w[0] + w[1]) ** 2 + (w[0] - w[1]) ** 3, [0, 0], False),
    "flat saddle": (lambda w: w[1] ** 2 - w[0] ** 4, [0, 0], False),
    "oblique flat saddle": (lambda w: jnp.sum(w**4) - 3 * jnp.prod(w) ** 2, [0, 0], False),
    "saddle of a cross term": (lambda w: w[0] * w[1] + w[0] ** 4 + w[1] ** 2, [0, 0], False),
    "Peano's surface": (lambda w: 1 + (w[1] - w[0] ** 2) * (w[1] - 3 * w[0] ** 2), [0, 0], False),
    "quartic and square": (lambda w: 1 + w[0] ** 4 + (w[1] - 2) ** 2, [0, 2], True),
    "product": (lambda w: (jnp.prod(w) - 1) ** 2, [0, 0, 0], False),
    "slope": (lambda w: w[0] + w[1] ** 2, [-3e38, 0], False),
    "tail": (lambda w: 1 + jnp.exp(-w[0]) + w[1] ** 2, [30, 0], False),
    "ridge of kinks": (lambda w: 9 * jnp.abs(w[0] - w[1]) + (w.sum() - 4) ** 2, [1, 1], False),
    "large constant": (lambda w: 1000 + jnp.sum((w - 1) ** 2), [1.3, 1], False),
    "quartic": (lambda w: jnp.sum((w - 1) ** 4), [1, 1], True),
    "kink": (lambda w: jnp.abs(w[0] - 1), [1], True),
    "origin": (lambda w: jnp.sum(w**2), [0, 0], True),
    "unused": (lambda w: 1 + (w[0] - 2) ** 2, [2, 5], True),
    "redundant sum": (lambda w: 1 + (w.sum() - 2) ** 2, [0.5, 1.5], True),
    "redundant difference": (lambda w: 1 + (w[0] - w[1] - 2) ** 2, [3, 1], True),
    "redundant ratio": (lambda w: 1 + (w[0] / w[1] - 2) ** 2, [6, 3], True),
    "softmax": (lambda w: -jax.nn.log_softmax(w).mean(), [2, 2, 2], True),
    "redundant product": (lambda w: 1 + (jnp.prod(w) - 2) ** 2, [0.5, 4], True),
}


@pytest.mark.parametrize("name", PLACES)
def test_a_place_whose_kind_is_known(name):
    loss, weights, is_minimum = PLACES[name]
    assert judged_at(loss, weights).status is (Status.CONVERGED if is_minimum else Status.STALLED)


@pytest.mark.thorough
@pytest.mark.parametrize("name", PLACES)
def test_the_same_in_float64(name, x64):
    loss, weights, is_minimum = PLACES[name]
    weights = [1e-7, 0] if name == "near an inflection" else weights
    assert judged_at(loss, weights).status is (Status.CONVERGED if is_minimum else Status.STALLED)


@pytest.mark.parametrize("loss", [lambda w: (w - 1) ** 4, lambda w: jnp.abs(w - 1)])
def test_a_minimum_without_curvature_is_reached(loss):
    result = ox.minimize(loss, 3.3)
    assert (result.status, result.params) == (Status.CONVERGED, pytest.approx(1))


@pytest.mark.thorough
def test_minima_in_the_origin():
    def powell(w):  # Its Jacobian is singular there.
        a, b, c, d = w
        return a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2

    def bowl(w):
        return jnp.sum(jnp.arange(1, 301) * w**2)

    assert (
        ox.minimize(ox.least_squares(powell), np.array([3.0, -1, 0, 1])).status is Status.CONVERGED
    )
    assert ox.minimize(bowl, np.ones(300), ox.lbfgs()).status is Status.CONVERGED


def test_an_endless_slope_does_not_converge():
    assert ox.minimize(lambda w: w[0] + w[1] ** 2, np.ones(2)).status is not Status.CONVERGED


def test_a_parabola_over_calendar_years():
    y = 350 + 1.5 * (YEARS - 1990) + 0.05 * (YEARS - 1990) ** 2
    loss = squares(lambda w, x: w[0] + w[1] * x + w[2] * x**2)
    result = ox.minimize(loss, np.ones(3), batch=(YEARS, y))
    assert result.status is Status.CONVERGED
    assert result.params[2] == pytest.approx(0.05, rel=1e-3)
    assert result.value < 1e-3


@pytest.mark.parametrize("kind", [squares, plain])
def test_a_line_over_time_stamps(kind):
    t = 1.66e9 + 60 * np.arange(200)
    batch = t.astype("f"), 1e-3 * (t - t[0])
    result = ox.minimize(kind(lambda w, t: w[0] + w[1] * t), np.zeros(2), batch=batch)
    is_right = result.params[1] == pytest.approx(1e-3, rel=0.05)
    assert is_right or (kind is plain and result.status is not Status.CONVERGED)


def decay(w, x):
    return (w[0] - w[2]) * jnp.exp(-x / w[1]) + w[2]


def test_a_decay_that_starts_on_a_plateau():
    x = np.linspace(60, 3060, 51)
    result = ox.minimize(
        squares(decay), np.array([1.0, 10, 1]), batch=(x, decay([100, 400, 20], x))
    )
    assert result.status is Status.CONVERGED
    assert result.params == pytest.approx([100, 400, 20], rel=1e-4)


PLATEAUS = {
    "logistic": (lambda w, x: w[0] * jax.nn.sigmoid(w[1] * (x - w[2])), [9, 0.3, 2005]),
    "step": (lambda w, x: jnp.where(x < w[2], w[0], w[1]), [1, 4, 2005]),
    "broken line": (lambda w, x: w[0] + w[1] * jnp.maximum(w[2] - x, 0), [1, 4, 2005]),
}


@pytest.mark.parametrize("kind", [squares, pytest.param(plain, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", PLATEAUS)
def test_a_plateau_is_named(name, kind):
    model, truth = PLATEAUS[name]
    result = ox.minimize(kind(model), np.ones(3), batch=(YEARS, model(truth, YEARS)))
    assert result.status is Status.STALLED
    assert "plateau" in result.message
    assert "`params[2]`" in result.message


@pytest.mark.parametrize("width", [3, pytest.param(100, marks=pytest.mark.thorough)])
def test_a_network_of_zeros(width):
    params = {"in": np.zeros((2, width)), "out": np.zeros((width, 1)), "bias": 0.0}
    loss = squares(lambda w, x: jnp.tanh(x @ w["in"]) @ w["out"] + w["bias"])
    x = NOISE.reshape(100, 2)
    result = ox.minimize(loss, params, batch=(x, x[:, 0] + 1))
    assert result.status is Status.STALLED


@pytest.mark.parametrize("kind", [squares, pytest.param(plain, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("spare", [1, pytest.param(300, marks=pytest.mark.thorough)])
def test_unused_and_redundant_weights_converge(kind, spare):
    x = np.linspace(0, 1, 200)
    loss = kind(lambda w, x: w["a"] * w["c"] * jnp.exp(w["b"] * x))
    params = {"a": 1.0, "b": 0.0, "c": 2.0, "spare": np.ones(spare)}
    result = ox.minimize(loss, params, batch=(x, 3 * np.exp(-x) + 0.01 * NOISE))
    assert result.status is Status.CONVERGED
    assert result.params["b"] == pytest.approx(-1, abs=0.01)
    assert result.message.endswith("(no effect on the loss: `params['spare']`).")


def test_a_large_constant_in_the_residuals_hides_no_minimum():
    x = np.linspace(0, 1, 200)
    loss = squares(lambda w, x: 1000 + w[0] * jnp.exp(w[1] * x))
    for noise in (0, 1e-3, 0.1):
        result = ox.minimize(loss, np.ones(2), batch=(x, 1000 + 3 * np.exp(-x) + noise * NOISE))
        assert result.status is Status.CONVERGED, noise


def planck(w, frequency):
    return w[0] * (frequency / 1e14) ** 3 / jnp.expm1(4.799e-11 * frequency / w[1])


@pytest.mark.parametrize("size", [1e-18, 1e-26])
@pytest.mark.parametrize("kind", [squares, plain])
def test_data_whose_squares_underflow(kind, size):
    frequency = np.linspace(1e13, 1e15, 50)
    batch = frequency, planck([size, 5000], frequency)
    result = ox.minimize(kind(planck), np.array([3 * size, 4000]), batch=batch)
    if kind is squares or result.status is Status.CONVERGED:
        assert result.status is Status.CONVERGED
        assert result.params == pytest.approx([size, 5000], rel=1e-4, abs=0)


def test_a_dose_of_zero():
    def hill(w, dose):
        return w[0] / (1 + (dose / w[1]) ** w[2])

    dose = np.array([0, 0.1, 0.3, 1, 3, 10, 30])
    batch = dose, hill([100, 2, 1.3], dose)
    result = ox.minimize(squares(hill), np.array([90, 1, 1.5]), batch=batch)
    assert result.status is Status.CONVERGED
    assert result.params == pytest.approx([100, 2, 1.3], rel=1e-4)


ROOTS = {
    "Weibull": (lambda w, t: 1 - jnp.exp(-((t / w[0]) ** w[1])), [3, 0.7]),
    "diffusion": (lambda w, t: jnp.sqrt(2 * w[0] * t) + w[1], [3, 1]),
}


@pytest.mark.parametrize("kind", [squares, pytest.param(plain, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", ROOTS)
def test_a_root_of_a_time_of_zero(name, kind):
    (model, truth), t = ROOTS[name], np.linspace(0, 10, 30)
    result = ox.minimize(kind(model), np.array([1, 0.9]), batch=(t, model(truth, t)))
    assert result.status is Status.CONVERGED
    assert result.params == pytest.approx(truth, rel=1e-4)


@pytest.mark.thorough
def test_softmax_regression_as_a_plain_loss():
    def loss(w, batch):
        logits = batch[0] @ w[0] + w[1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    for seed in range(6):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(200, 3))
        batch = x, np.argmax(x + rng.gumbel(size=x.shape), axis=1)
        result = ox.minimize(loss, (np.zeros((3, 3)), np.zeros(3)), batch=batch)
        assert result.status is Status.CONVERGED, seed


@pytest.mark.thorough
def test_a_factorisation_converges_to_the_singular_values():
    rng = np.random.default_rng(0)
    matrix, start = rng.normal(size=(8, 6)), (rng.normal(size=(8, 2)), rng.normal(size=(2, 6)))
    result = ox.minimize(ox.least_squares(lambda w: w[0] @ w[1] - matrix), start)
    assert result.status is Status.CONVERGED
    assert result.value == pytest.approx(np.sum(np.linalg.svdvals(matrix)[2:] ** 2) / 48, rel=1e-5)


def test_weights_from_before_the_minimum_are_not_called_converged():
    loss, ones = squares(lambda w, x: w * x), np.ones(3)
    result = ox.minimize(loss, 0.0, batch=(ones, ones), validation=(ones, -ones), patience=100)
    assert (result.status, result.params) == (Status.EARLY_STOPPED, 0)


def columns_in_many_units(count, rows=1000):
    rng = np.random.default_rng(count)
    x, units = rng.normal(size=(rows, count)), np.logspace(-4, 4, count)
    return x * units, x @ rng.normal(size=count), rng


@pytest.mark.slow
@pytest.mark.parametrize("count", [100, 300])
def test_lbfgs_is_honest_about_columns_in_many_units(count):
    x, y, rng = columns_in_many_units(count)
    loss = squares(lambda w, x: x @ w)
    batch = x, y + 0.1 * rng.normal(size=len(y))
    result = ox.minimize(loss, np.zeros(count), ox.lbfgs(), batch=batch, max_steps=3000)
    assert result.status is not Status.CONVERGED or result.value < 0.011
    best = np.linalg.lstsq(*batch)[0]
    assert judged_at(loss, best, batch=batch).status is Status.CONVERGED


@pytest.mark.thorough
@pytest.mark.parametrize(("kind", "count"), [(plain, 16), (plain, 17), (squares, 201)])
def test_one_more_column_in_other_units_is_no_cliff(kind, count):
    x, y, rng = columns_in_many_units(count)
    batch = x, y + 0.1 * rng.normal(size=len(y))
    result = ox.minimize(kind(lambda w, x: x @ w), np.zeros(count), batch=batch)
    assert result.status is Status.CONVERGED
    assert result.value == pytest.approx(np.linalg.lstsq(*batch)[1][0] / len(y), rel=1e-3)


@pytest.mark.thorough
def test_logistic_regression_on_201_columns_in_other_units():
    x, y, rng = columns_in_many_units(201, rows=2000)
    labels = (y / 8 + rng.logistic(size=len(y)) > 0).astype(float)
    loss = ox.supervised(lambda w, x: x @ w, optax.sigmoid_binary_cross_entropy)
    result = ox.minimize(loss, np.zeros(201), batch=(x, labels))
    scaled = x / x.std(axis=0)
    best = LogisticRegression(alpha=0, fit_intercept=False, tol=1e-8).fit(scaled, labels)
    assert result.status is Status.CONVERGED
    assert result.value == pytest.approx(log_loss(labels, best.predict_proba(scaled)), rel=1e-4)


@pytest.mark.thorough
def test_a_parabola_over_years_among_many_other_columns():
    rng = np.random.default_rng(0)
    years, others = rng.choice(YEARS, 1000), rng.normal(size=(1000, 300))
    x = np.c_[np.vander(years, 3), others]
    y = 0.05 * (years - 1990) ** 2 + others.sum(axis=1)
    result = ox.minimize(squares(lambda w, x: x @ w), np.zeros(303), batch=(x, y))
    assert result.status is not Status.CONVERGED or result.value < 0.01


@pytest.mark.thorough
@pytest.mark.parametrize("slope", [lambda w: w[0] / w[1], lambda w: w[0] - w[1]])
def test_redundant_weights_may_cancel(slope):
    x = np.linspace(0, 1, 200)
    loss = squares(lambda w, x: slope(w) * x + w[2])
    result = ox.minimize(loss, np.array([101.0, 100, 0]), batch=(x, 2 * x + 1 + 0.01 * NOISE))
    assert result.status is Status.CONVERGED


def test_redundant_weights_stay_put_on_many_examples():
    x = np.linspace(0, 1, 50_000)
    loss = squares(lambda w, x: w[0] * w[1] * jnp.exp(w[2] * x))
    result = ox.minimize(loss, np.ones(3), batch=(x, 4 * np.exp(-x) + 0.1 * np.sin(999 * x)))
    assert result.status is Status.CONVERGED
    assert result.params == pytest.approx([2, 2, -1], abs=0.02)


def test_scipy_finds_no_random_decay_falsely_converged_or_never_ending():
    fits = [curve_fits.draw(seed, ["decay"], 0, [np.float32]) for seed in range(40)]
    found, broken = curve_fits.tally(fits)
    assert found >= 25
    assert broken.keys() <= {"STALLED at the minimum"}


@pytest.mark.slow
def test_scipy_agrees_with_the_status_of_random_curve_fits():
    found, broken = curve_fits.tally(curve_fits.first(500))
    assert found >= 400
    assert len(broken.pop("STALLED at the minimum", [])) <= 0.01 * found
    assert not broken


@pytest.mark.thorough
def test_a_valley_that_falls_too_gently_for_float32_is_no_minimum():
    fits = [curve_fits.draw(seed) for seed in (1888, 1926, 2608, 4402, 7768, 7861, 11246, 11707)]
    assert "falsely CONVERGED" not in curve_fits.tally(fits)[1]


def test_the_message_of_one_of_many_runs():
    def fit(power):
        return ox.minimize(lambda w: w**2 * power, 0.0, optax.sgd(0.1))

    results = jax.vmap(fit)(jnp.array([1.0, -1.0]))
    first, second = (jax.tree.map(lambda x, i=i: x[i], results).message for i in (0, 1))
    assert "reached a minimum" in first
    assert "saddle or a maximum" in second
    with pytest.raises(ValueError, match="several runs"):
        _ = results.message
