import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optax_ext as ox
from optax_ext import Status
from tests.helpers import ROSENBROCK_START, rosenbrock, rosenbrock_residuals, train

LM = ox.levenberg_marquardt()
ROSENBROCK = ox.least_squares(rosenbrock_residuals)
LINE = ox.least_squares(lambda w, e: w * e[0] - e[1])
POINTS = np.linspace(1, 2, 8)


@pytest.mark.parametrize(
    "optimizer", [LM, optax.adam(0.01), optax.lbfgs()], ids=["lm", "adam", "lbfgs"]
)
def test_the_loop_is_the_hand_written_one(optimizer, x64):
    result = ox.minimize(ROSENBROCK, ROSENBROCK_START, optimizer, max_steps=9, monitor=lambda w: w)
    path, _ = train(ROSENBROCK, optimizer, ROSENBROCK_START, 9)
    assert (result.status, result.steps) == (Status.MAX_STEPS, 9)
    assert result.params == pytest.approx(np.array(path[-1]), rel=1e-9)
    assert result.history.step.tolist() == list(range(10))
    assert result.history.monitor == pytest.approx(np.array(path), rel=1e-9)
    assert result.history.value == pytest.approx(rosenbrock(np.transpose(path)) / 2, rel=1e-9)
    assert result.value == result.history.value[-1]


def test_a_line_search_that_does_not_end_the_chain_is_not_believed():
    optimizer = optax.chain(optax.lbfgs(), optax.scale(0.5))
    result = ox.minimize(rosenbrock, ROSENBROCK_START, optimizer, max_steps=3)
    assert result.value == pytest.approx(rosenbrock(result.params))


@pytest.mark.parametrize("optimizer", [LM, optax.adam(0.1)], ids=["lm", "adam"])
def test_the_run_stops_at_the_first_step_below_the_target(optimizer):
    result = ox.minimize(ROSENBROCK, ROSENBROCK_START, optimizer, target=1e-3)
    assert result.status is Status.TARGET_REACHED
    assert result.history.value[-1] <= 1e-3 < result.history.value[:-1].min()
    assert ox.minimize(ROSENBROCK, ROSENBROCK_START, optimizer, target=100).steps == 0


def test_it_says_which_method_it_chose():
    assert ox.minimize(ROSENBROCK, ROSENBROCK_START).method == "levenberg_marquardt"
    assert ox.minimize(ROSENBROCK, ROSENBROCK_START, LM).method is None
    result = ox.minimize(rosenbrock, ROSENBROCK_START)
    assert result.method == "bfgs"
    assert result.params == pytest.approx([1, 1], abs=1e-4)


@pytest.mark.thorough
def test_it_chooses_no_matrix_that_is_too_large():
    loss = ox.least_squares(lambda w, i: w[i] - 1)
    result = ox.minimize(loss, np.zeros(20_000), batch=np.arange(20_000))
    assert (result.method, result.status) == ("levenberg_marquardt", Status.CONVERGED)


def test_resuming_goes_on_where_the_run_ended():
    adam = optax.adam(0.1)
    half = ox.minimize(rosenbrock, ROSENBROCK_START, adam, max_steps=30)
    rest = ox.minimize(rosenbrock, half.params, adam, max_steps=30, state=half.state)
    assert np.array_equal(
        rest.params, ox.minimize(rosenbrock, ROSENBROCK_START, adam, max_steps=60).params
    )


def test_nan_in_the_data_returns_the_start():
    result = ox.minimize(LINE, 1.0, batch=(POINTS, POINTS * np.nan))
    assert (result.status, result.params, result.steps) == (Status.NON_FINITE, 1, 0)


def test_a_diverging_run_returns_finite_weights():
    result = ox.minimize(lambda x: x**2, 1.0, optax.sgd(1.5, momentum=0.0))
    assert result.status is Status.NON_FINITE
    assert result.params == (-2.0) ** result.steps
    assert result.value == result.params**2
    assert result.history.step[-1] == result.steps
    assert np.isfinite(jax.tree.leaves(result.state)).all()


NOT_MINIMA = {
    "plateau": (lambda w: 4 * (1 - jnp.exp(-w @ w)), [-2.8, -2.5], optax.sgd(1e-4)),
    "flat to the last bit": (lambda w: 1 - jnp.exp(-w @ w), [30.0, 30.0], optax.sgd(0.1)),
    "saddle": (lambda w: w[0] ** 2 - w[1] ** 2 + w[1] ** 4, [1.0, 0.0], ox.bfgs()),
    "saddle of many weights": (lambda w: w[1:] @ w[1:] - w[0] ** 2, np.arange(99.0), ox.lbfgs()),
    "plateau of many weights": (lambda w: 1 - jnp.exp(-w @ w), np.full(99, 9.0), ox.lbfgs()),
    "a weight left behind": (
        lambda w: jnp.mean((w[0] + (w[1] - 2e-9) * jnp.linspace(0, 1e9, 40) - 3) ** 2),
        [0.0, 0.0],
        ox.lbfgs(),
    ),
    "maximum": (lambda w: jnp.cos(w[0]), [0.0], optax.sgd(0.1)),
    "rate too small": (rosenbrock, [-1.2, 1.0], optax.sgd(1e-12)),
    "valley floor": (
        lambda w: 1e8 * (w[0] - w[1]) ** 2 + (w[0] - 2) ** 2,
        [1, 1 + 1e-7],
        optax.sgd(0.0),
    ),
}


@pytest.mark.parametrize("name", NOT_MINIMA)
def test_a_stall_is_not_called_convergence(name):
    loss, start, optimizer = NOT_MINIMA[name]
    assert ox.minimize(loss, np.array(start), optimizer).status is Status.STALLED


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.MultiSteps(optax.sgd(0.25), 64),
        optax.sgd(optax.linear_schedule(0, 0.25, 100, transition_begin=700)),
    ],
    ids=["MultiSteps", "late warm-up"],
)
@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_pause_is_not_called_a_stall(optimizer, batch_size):
    options = {"batch": (np.ones(2), np.full(2, 3.0)), "batch_size": batch_size, "max_steps": 5000}
    result = ox.minimize(LINE, 0.0, optimizer, **options)
    assert (result.status, result.params) == (Status.CONVERGED, pytest.approx(3, rel=1e-3))


def test_a_straight_line_over_large_inputs_is_solved_by_default():
    x = np.linspace(0, 1e9, 40)
    result = ox.minimize(lambda w: jnp.mean((w[0] + w[1] * x - (3 + 2e-9 * x)) ** 2), np.zeros(2))
    assert result.params == pytest.approx([3, 2e-9], rel=1e-4)


def test_the_target_is_not_claimed_for_earlier_weights():
    options = {"batch": (POINTS, 9 * POINTS), "validation": (POINTS, POINTS), "target": 1e-3}
    result = ox.minimize(LINE, 1.0, **options)
    assert (result.status, result.params) == (Status.EARLY_STOPPED, 1)


def test_the_tolerance_ends_a_run_sooner_in_any_units(x64):
    def run(scale, unit, tolerance):
        def loss(w, context):
            return context[0] * jnp.sum(jnp.array([1, 0.1]) * (w / context[1] - 3) ** 2)

        optimizer = optax.inject_hyperparams(optax.sgd)(0.1 * unit**2 / scale)
        options = {"context": (scale, unit), "tolerance": tolerance, "max_steps": 5000}
        return ox.minimize(loss, np.zeros(2), optimizer, **options)

    plain, scaled, tight = run(1.0, 1.0, 1e-4), run(2.0**-40, 2.0**20, 1e-4), run(1.0, 1.0, None)
    assert plain.status == scaled.status == tight.status == Status.CONVERGED
    assert plain.steps == scaled.steps < tight.steps / 2
    assert plain.params == pytest.approx([3, 3], rel=1e-4)


def test_a_loose_tolerance_does_not_stop_a_slow_start():
    result = ox.minimize(ROSENBROCK, ROSENBROCK_START, ox.levenberg_marquardt(1e6), tolerance=1e-3)
    assert result.params == pytest.approx([1, 1], abs=1e-3)


def test_a_second_call_compiles_nothing(compilations):
    def residuals(w, example):
        return w * example[0] - example[1]

    def run(l2, damping, **options):
        loss, optimizer = ox.least_squares(residuals, l2), ox.levenberg_marquardt(damping)
        return ox.minimize(loss, 1.0, optimizer, batch=(POINTS, 3 * POINTS), **options)

    run(1e-9, 1e-3, max_steps=100)
    compilations.clear()
    assert run(1e-9, 1e-3, max_steps=10**7).status is Status.CONVERGED
    assert run(1e-8, 1e-2, target=np.float32(0.1), tolerance=0).status is Status.TARGET_REACHED
    assert run(1e-9, 1e-3, max_steps=np.int64(2), progress=lambda *_: None).steps == 2
    assert not compilations


def test_a_bad_member_of_an_ensemble_leaves_the_others_alone():
    targets = jnp.stack([3 * POINTS, np.nan * POINTS, -POINTS])
    results = jax.jit(jax.vmap(lambda y: ox.minimize(LINE, 1.0, batch=(POINTS, y))))(targets)
    assert results.params == pytest.approx([3, 1, -1])
    assert results.status.tolist() == [Status.CONVERGED, Status.NON_FINITE, Status.CONVERGED]
    assert np.array_equal(results.history.value[:, -1], results.value, equal_nan=True)


RAMP = optax.sgd(1.0)


@given(steps=st.integers(0, 70_000) | st.sampled_from([1022, 1023, 1024, 2046, 2047]))
def test_the_history_is_bounded_and_evenly_thinned(steps):
    history = ox.minimize(jnp.negative, 0.0, RAMP, max_steps=steps, monitor=jnp.square).history
    assert min(steps + 1, 1023) <= len(history.step) <= 1024
    assert (history.step[0], history.step[-1]) == (0, steps)
    assert np.all((np.diff(history.step) > 0) & (np.diff(history.step) <= 1 + steps / 511))
    assert np.array_equal(history.value, -history.step)
    assert history.monitor == pytest.approx(history.step.astype(float) ** 2)


@pytest.mark.parametrize(("patience", "waited"), [(3, 3), (None, 500)])
def test_validation_returns_the_best_weights_seen(patience, waited):
    # Training pulls the weight towards 10, past the validation data's best at 2.
    loss, adam = ox.least_squares(lambda w, y: w - y, l2=1e-3), optax.adam(0.01)
    options = {"batch": np.array([10.0]), "validation": np.array([2.0]), "patience": patience}
    result = ox.minimize(loss, 0.0, adam, **options)
    scores = result.history.validation
    assert result.status is Status.EARLY_STOPPED
    assert result.params == pytest.approx(2, abs=0.01)
    assert result.validation == scores.min() == pytest.approx((result.params - 2) ** 2)
    assert result.steps == result.history.validation_step[scores.argmin()] + waited
    assert result.value == loss(result.params, options["batch"])


def test_lm_waits_six_steps_by_default():
    options = {"batch": (POINTS, 9 * POINTS), "validation": (POINTS, POINTS)}
    result = ox.minimize(LINE, 1.0, ox.levenberg_marquardt(1e3), **options)
    assert (result.status, result.steps, result.params) == (Status.EARLY_STOPPED, 6, 1)


def test_the_progress_bar_shows_the_same_run(capfd):
    quiet = ox.minimize(ROSENBROCK, ROSENBROCK_START, max_steps=7)
    assert capfd.readouterr() == ("", "")
    shown = ox.minimize(ROSENBROCK, ROSENBROCK_START, max_steps=7, progress=True)
    bar = capfd.readouterr().err
    assert "7/7" in bar
    assert f"loss={quiet.value:.3e}" in bar
    assert np.array_equal(shown.params, quiet.params)


def test_compare_runs_each_optimizer_from_the_same_start():
    optimizers = {"LM": LM, "SGD": optax.sgd(1e-3)}
    options = {"batch": (POINTS, 3 * POINTS), "validation": (POINTS, 4 * POINTS), "max_steps": 40}
    comparison = ox.compare(LINE, 1.0, optimizers, **options)
    header, *rows = (line.split() for line in str(comparison).splitlines())
    assert header == ["optimizer", "loss", "held-out", "steps", "seconds", "compile", "status"]
    for row, (name, optimizer) in zip(rows, optimizers.items(), strict=True):
        alone, entry = ox.minimize(LINE, 1.0, optimizer, **options), comparison[name]
        assert row[:4] == [name, f"{alone.value:.3e}", f"{alone.validation:.3e}", str(alone.steps)]
        times, values = entry.curve
        assert np.array_equal(values, alone.history.value)
        assert np.all(np.diff([0, *times, entry.seconds]) >= 0)


BAD_CALLS = {
    "`max_steps` must be in": {"max_steps": -1},
    "`max_steps` must be a whole": {"max_steps": 2.5},
    "`tolerance` must be in": {"tolerance": -1.0},
    "`target` must be in": {"target": np.nan},
    "`patience`.*`validation`": {"patience": 3},
    "Call the factory": {"optimizer": ox.levenberg_marquardt},
    "must return one real number": {"loss": lambda w: w},
    "must be a function": {"loss": 1.0},
    "takes no data": {"batch": POINTS},
    "`state` does not belong": {"state": optax.adam(0.1).init(np.ones(2))},
    "has type int": {"params": np.array([1, 2])},
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input(message):
    with pytest.raises((TypeError, ValueError), match=message):
        ox.minimize(**{"loss": rosenbrock, "params": ROSENBROCK_START} | BAD_CALLS[message])


def test_progress_is_refused_under_jit():
    with pytest.raises(ValueError, match="`progress` cannot"):
        jax.jit(lambda w: ox.minimize(rosenbrock, w, progress=True))(ROSENBROCK_START)
