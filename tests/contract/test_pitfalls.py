"""Small problems that break other libraries, for every method that they can touch.

Problems of one shape share a compiled loop: `context` picks one, and scales it.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.contract.methods import BOLD, DESCENDING, LM, LOOKAHEAD, METHODS, RULE, SEARCH, each
from tests.helpers import (
    ROSENBROCK_START,
    doubled,
    flat,
    rosenbrock,
    rosenbrock_residuals,
    training_step,
)


def beale(x, y):
    return sum((c - x + x * y**k) ** 2 for k, c in enumerate([1.5, 2.25, 2.625], 1))


def wood(w):
    valleys = rosenbrock(w[:2]) + 90 * (w[3] - w[2] ** 2) ** 2 + (1 - w[2]) ** 2
    return valleys + 10 * (w[1] + w[3] - 2) ** 2 + 0.1 * (w[1] - w[3]) ** 2


def powell(w):
    squares = (w[0] + 10 * w[1]) ** 2 + 5 * (w[2] - w[3]) ** 2
    return squares + (w[1] - 2 * w[2]) ** 4 + 10 * (w[0] - w[3]) ** 4


def helix(w):
    turn = jnp.arctan2(-w[1], -w[0]) / (2 * jnp.pi) + 0.5
    turn = jnp.where(turn > 0.75, turn - 1, turn)
    return 100 * (w[2] - 10 * turn) ** 2 + 100 * (jnp.hypot(w[0], w[1]) - 1) ** 2 + w[2] ** 2


def branin(x, y):
    valley = y - 5.1 / (4 * np.pi**2) * x**2 + 5 / np.pi * x - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * jnp.cos(x) + 10


def singular(w):
    return jnp.mean((1e4 * jnp.linspace(1, 2, 8) * (w[0] + w[1] - 2)) ** 2)


# The loss, the start, the minimum, and how near to come. Unused weights are left out.
CLASSICS = {
    "Rosenbrock": (rosenbrock, [-1.2, 1], [1, 1], 1e-4),
    "Beale": (lambda w: beale(*w[:2]), [1, 1], [3, 0.5], 1e-4),
    "Wood": (wood, [-3, -1, -3, -1], [1, 1, 1, 1], 1e-3),
    "Powell's singular": (powell, [3, -1, 0, 1], [0, 0, 0, 0], 1e-2),
    "helical valley": (helix, [-1, 0, 0], [1, 0, 0], 1e-4),
    "Branin": (lambda w: branin(*w[:2]), [2.5, 3], [np.pi, 2.275], 1e-3),
}
PITFALLS = {
    "small residual": (lambda w: (1e-5 * (w[0] - 5)) ** 2, [0], [5], 1e-5),
    "small start": (lambda w: (w[0] - 5) ** 2, [1e-12], [5], 1e-5),
    "large start": (lambda w: (w[0] - 5) ** 2, [1e8], [5], 1e-5),
    "steep": (lambda w: 1000 * w[0] ** 2, [1], [0], 1e-6),
    "steeper": (lambda w: 1e14 * w[0] ** 2, [1e-8], [0], 1e-14),
    "NaN at the first trial": (lambda w: 100 * w[0] - 10 * jnp.log(w[0]), [0.5], [0.1], 2e-4),
    "plateau": (lambda w: 4 * (1 - jnp.exp(-w @ w)), [-2.8, -2.5], [0, 0], 1e-3),
    "logarithm": (lambda w: (jnp.log(w[0]) + 3) ** 2, [1], [0.049787], 1e-6),
    "kink": (lambda w: jnp.abs(w[0]), [1.3], [0], 1e-6),
    "singular": (singular, [0, 0], [1, 1], 1e-5),
    "at the optimum": (rosenbrock, [1, 1], [1, 1], 0),
    "near a maximum": (lambda w: jnp.cos(w[0]), [0.1], [np.pi], 1e-3),
}
PROBLEMS = CLASSICS | PITFALLS
# Where there are many minima, these map them all to the one above.
CANONICAL = {
    "singular": lambda w: padded([(w[0] + w[1]) / 2] * 2),
    "near a maximum": lambda w: w % (2 * np.pi),
}


def any_problem(w, context):
    return context[1] * jax.lax.switch(context[0], [row[0] for row in PROBLEMS.values()], w)


def padded(values):
    return np.pad(np.array(values, float), (0, 4 - len(values)))


def run(method, name, scale=1.0, start=None, max_steps=20_000, **options):
    context = list(PROBLEMS).index(name), scale
    start = padded(PROBLEMS[name][1]) if start is None else start
    return ox.minimize(
        any_problem, start, method.build(), context=context, max_steps=max_steps, **options
    )


def faults(method, name, scale=1.0):
    result, (_, _, minimum, margin) = run(method, name, scale), PROBLEMS[name]
    values, epsilon = result.history.value, np.finfo(result.params.dtype).eps
    end = CANONICAL.get(name, np.asarray)(result.params)
    if not np.abs(end - padded(minimum)).max() <= margin:
        yield name, scale, "ended at", result.params, result.status
    allowed = 8 * epsilon * np.abs(values[:-1])
    if "linesearch" in method.keywords:
        # Brent's search goes on to where the last bit of a weight is all that is left of the loss.
        allowed += float(epsilon) ** 4 * abs(values[0])
    if not np.all(np.diff(values) / np.diff(result.history.step) <= allowed):
        yield name, scale, "went uphill"
    if not np.isfinite(flat(result.state)).all():
        yield name, scale, "has a state that is not finite"


def check_scalar_problems(method):
    scales = (1e-8, 1e-4, 1.0, 1e8)
    assert not [fault for n in CLASSICS for s in scales for fault in faults(method, n, s)]
    assert not [fault for name in PITFALLS for fault in faults(method, name)]
    for name in ("steep", "steeper"):
        first, second = run(method, name, max_steps=1).history.value
        assert second < first


@each(SEARCH, without="structured", thorough=True)
def test_classic_problems_at_any_scale_and_pitfalls(method):
    check_scalar_problems(method)


@pytest.mark.thorough
@each(SEARCH, costly=True, without="structured")
def test_classic_problems_and_pitfalls_in_float64(method, x64):
    check_scalar_problems(method)


@each(SEARCH, without="structured", thorough=True)
@pytest.mark.parametrize("name", ["Rosenbrock", "Branin"])
def test_convergence_is_seen_and_final(method, name):
    result = run(method, name)
    assert result.status is ox.Status.CONVERGED
    later = run(method, name, start=result.params, state=result.state)
    assert np.array_equal(later.params, result.params)


def plateau(w):
    return 2 * jnp.sqrt(1 - jnp.exp(-w @ w))


# The residuals, the start, the solution, and the absolute margin beside a relative one of 1e-5.
# The wide margins are where the float32 residual is flat to rounding.
FITS = {
    "Rosenbrock": (rosenbrock_residuals, [-1.2, 1], [1, 1], 0),
    "small residual": (lambda w: 1e-5 * (w[0] - 5), [0], [5], 0),
    "small start": (lambda w: w[0] - 5, [1e-12], [5], 0),
    "large start": (lambda w: w[0] - 1e-3, [1e8], [1e-3], 0),
    "steep": (lambda w: 1000**0.5 * w[0], [1], [0], 1e-10),
    "steeper": (lambda w: 1e7 * w[0], [1e-8], [0], 1e-14),
    "NaN at the first trial": (lambda w: jnp.log(w[0]) + 3, [1], [np.exp(-3)], 0),
    "kink": (lambda w: jnp.abs(w[0]), [1.3], [0], 1e-10),
    "residual left at the minimum": (lambda w: (w[0] - 2) ** 2 + 1, [5], [2], 1e-3),
    "plateau": (plateau, [-2.8, -2.5], [0, 0], 1e-3),
    "stiff and soft": (lambda w: (1e8 * (w[0] - 1), w[1] - 2), [0, 0], [1, 2], 0),
    "Brown, badly scaled": (
        lambda w: (w[0] - 1e6, w[1] - 2e-6, w[0] * w[1] - 2),
        [1, 1],
        [1e6, 2e-6],
        1e-10,
    ),
}


def three_residuals(function):
    def filled(w):
        residuals = jnp.ravel(jnp.array(function(w)))
        return jnp.pad(residuals, (0, 3 - residuals.size))

    return filled


@ox.least_squares
def any_fit(w, context):
    branches = [three_residuals(row[0]) for row in FITS.values()]
    return context[1] ** 0.5 * jax.lax.switch(context[0], branches, w)


def fit(method, name, size, scale=1.0, **options):
    start, context = padded(FITS[name][1])[:size], (list(FITS).index(name), scale)
    return ox.minimize(any_fit, start, method.build(), context=context, **options)


@pytest.mark.thorough
@each(LM, costly=True, without="penalised")
@pytest.mark.parametrize("size", [2, 4], ids=["tall", "wide"])
def test_least_squares_pitfalls(method, size, dtype):
    for name, (_, _, solution, margin) in FITS.items():
        result = fit(method, name, size)
        assert result.params == pytest.approx(padded(solution)[:size], rel=1e-5, abs=margin), name
        assert result.steps < 200, name
        assert np.isfinite(flat(result.state)).all(), name
    for name in ("steep", "steeper"):
        assert abs(fit(method, name, size, max_steps=1).params[0]) < FITS[name][1][0] / 100
    for scale in (1e-8, 1e-4, 1.0, 1e8):
        result = fit(method, "Rosenbrock", size, scale)
        assert result.params[:2] == pytest.approx([1, 1], abs=1e-5), scale
        assert result.status is ox.Status.CONVERGED, scale


@pytest.mark.thorough
@pytest.mark.parametrize("name", FITS)
def test_least_squares_pitfalls_without_a_matrix(name, dtype):
    _, _, solution, margin = FITS[name]
    for scale in (1e-8, 1.0, 1e8):
        result = fit(METHODS["kronecker_lbfgs"], name, 2, scale)
        assert result.params == pytest.approx(padded(solution)[:2], rel=1e-5, abs=margin), scale
        assert np.isfinite(flat(result.state)).all()


@each(LM, thorough=True)
def test_a_singular_normal_matrix(method, dtype):
    loss = ox.least_squares(lambda x, t: 1e4 * t * (x[0] + x[1] - 2))
    result = ox.minimize(loss, np.zeros(2), method.build(), batch=np.linspace(1, 2, 8))
    assert result.params.sum() == pytest.approx(2, abs=1e-6)
    assert result.status is ox.Status.CONVERGED


@each(*DESCENDING, costly=True, without="penalised")
def test_clipping_in_front(method):
    loss = ox.least_squares(rosenbrock_residuals) if method.is_structured else rosenbrock
    optimizer = optax.chain(optax.clip_by_global_norm(1), method.build())
    result = ox.minimize(loss, ROSENBROCK_START, optimizer, max_steps=5000)
    margin, rise = (1e-5, 0) if method.kind is LM else (1e-4, 1e-6)
    assert result.params == pytest.approx([1, 1], abs=margin)
    assert np.all(np.diff(result.history.value) <= rise * result.history.value[:-1])


@each(*DESCENDING, costly=True, without="penalised")
def test_a_frozen_leaf_stays(method):
    loss = ox.least_squares(lambda p, row: row[0] * p["a"] + row[1] * p["b"] - row[2])
    optimizer = optax.chain(optax.freeze({"a": False, "b": True}), method.build())
    step = jax.jit(training_step(loss, optimizer))
    for rows, a in [
        ([[1, 1, 3], [0, 0, 0]], 2),
        ([[1, 0, 3], [0, 1, 0]], 3),
        ([[1, -1, 0], [1, 0, 3]], 2),  # The gradient for `b` is zero at the start.
    ]:
        params = {"a": jnp.float32(1), "b": jnp.float32(1)}
        state = optimizer.init(params)
        for _ in range(4):
            params, state = step(params, state, np.array(rows, "f"))
        assert params == {"a": pytest.approx(a), "b": 1}


@each(*DESCENDING, costly=True)
def test_a_model_with_only_a_custom_vjp(method):
    squares = ox.least_squares(lambda x: doubled(x) - 1)
    loss = squares if method.is_structured else lambda x: (doubled(x) - 1) ** 2
    result = ox.minimize(loss, 3.0, method.build())
    assert (result.params, result.status) == (pytest.approx(0.5), ox.Status.CONVERGED)


def line(w, t):
    return w[0] + w[1] * t


TERMS = ox.least_squares(
    {"slope": lambda w, t: jax.grad(line, 1)(w, t) - 2, "start": lambda w, t: line(w, t) - 1}
)


def solve_terms(method, start_time):
    batch = {"slope": np.linspace(0, 1, 5), "start": np.full(1, start_time)}
    return ox.minimize(TERMS, np.zeros(2), method.build(), batch=batch)


@each(costly=True)
def test_terms_with_input_derivatives(method):
    # A constant rate leaves some rules circling the minimum.
    margin = 1e-6 if method.kind in DESCENDING else 0.05
    assert solve_terms(method, 0.0).params == pytest.approx([1, 2], rel=margin)


@each(costly=True)
def test_a_nan_in_the_data_returns_the_start(method):
    result = solve_terms(method, np.nan)
    assert (result.status, result.params.tolist()) == (ox.Status.NON_FINITE, [0, 0])


@pytest.mark.thorough
@each(RULE, LOOKAHEAD, BOLD, SEARCH, costly=True, without="structured")
def test_an_unbounded_member_does_not_claim_convergence(method):
    def solve(a):
        return ox.minimize(lambda y: a * y**2 + y, 1.0, method.build(), max_steps=100)

    results = jax.vmap(solve)(jnp.array([1.0, 0.0]))
    assert results.status[1] != ox.Status.CONVERGED
    assert np.isfinite(results.params).all()
    if method.kind is SEARCH:
        assert (results.params[0], results.status[0]) == (pytest.approx(-0.5), ox.Status.CONVERGED)
