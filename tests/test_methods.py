"""The methods for any scalar loss, on classic problems and on those that break other libraries.

Problems of one shape share a compiled loop: `context` picks one, and scales it.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from bench import tasks
from tests.helpers import ROSENBROCK_START, doubled, flat, rosenbrock, train

NAMES = [
    "bfgs",
    "ssbfgs",
    "ssbroyden",
    "lbfgs",
    "one_step_secant",
    "conjugate_gradient",
    "scaled_conjugate_gradient",
    "newton",
    "newton_cg",
]
each_method = pytest.mark.parametrize("method", [getattr(ox, name)() for name in NAMES], ids=NAMES)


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
    return ox.minimize(any_problem, start, method, context=context, max_steps=max_steps, **options)


def faults(method, name, scale=1.0):
    result, (_, _, minimum, margin) = run(method, name, scale), PROBLEMS[name]
    values, epsilon = result.history.value, np.finfo(result.params.dtype).eps
    end = CANONICAL.get(name, np.asarray)(result.params)
    if not np.abs(end - padded(minimum)).max() <= margin:
        yield name, scale, "ended at", result.params, result.status
    if not np.all(
        np.diff(values) / np.diff(result.history.step) <= 8 * epsilon * np.abs(values[:-1])
    ):
        yield name, scale, "went uphill"
    if not np.isfinite(flat(result.state)).all():
        yield name, scale, "has a state that is not finite"


@each_method
def test_classic_problems_at_any_scale(method, dtype):
    scales = (1e-8, 1e-4, 1.0, 1e8)
    assert not [fault for n in CLASSICS for s in scales for fault in faults(method, n, s)]


@each_method
def test_pitfalls(method, dtype):
    assert not [fault for name in PITFALLS for fault in faults(method, name)]
    for name in ("steep", "steeper"):
        first, second = run(method, name, max_steps=1).history.value
        assert second < first


@each_method
@pytest.mark.parametrize("name", ["Rosenbrock", "Branin"])
def test_convergence_is_seen_and_final(method, name):
    result = run(method, name)
    assert result.status is ox.Status.CONVERGED
    later = run(method, name, start=result.params, state=result.state)
    assert np.array_equal(later.params, result.params)


@each_method
def test_clipping_in_front(method):
    optimizer = optax.chain(optax.clip_by_global_norm(1), method)
    result = ox.minimize(rosenbrock, ROSENBROCK_START, optimizer, max_steps=5000)
    assert result.params == pytest.approx([1, 1], abs=1e-4)
    assert np.all(np.diff(result.history.value) <= 1e-6 * result.history.value[:-1])


@each_method
def test_a_frozen_leaf_stays(method):
    optimizer = optax.chain(optax.freeze({"a": False, "b": True}), method)
    path, _ = train(lambda p: (p["a"] + p["b"] - 3) ** 2, optimizer, {"a": 1.0, "b": 1.0}, 5)
    assert path[-1] == {"a": pytest.approx(2), "b": 1}


@pytest.mark.parametrize("method", [ox.newton, ox.newton_cg, ox.scaled_conjugate_gradient])
def test_a_model_with_only_a_custom_vjp(method):
    assert ox.minimize(lambda x: (doubled(x) - 1) ** 2, 3.0, method()).params == pytest.approx(0.5)


@pytest.mark.parametrize("method", [ox.bfgs, ox.newton, ox.conjugate_gradient])
def test_an_unbounded_member_does_not_claim_convergence(method):
    def solve(a):
        return ox.minimize(lambda y: a * y**2 + y, 1.0, method(), max_steps=100)

    results = jax.vmap(solve)(jnp.array([1.0, 0.0]))
    assert (results.params[0], results.status[0]) == (pytest.approx(-0.5), ox.Status.CONVERGED)
    assert results.status[1] != ox.Status.CONVERGED
    assert np.isfinite(results.params).all()


def test_ssbroyden_fits_sinc_in_float32():
    loss = ox.least_squares(tasks.sinc(0).functions)
    for seed in range(10):
        task = tasks.sinc(seed)
        options = {"batch": task.batch, "target": 1e-4, "max_steps": 5000}
        result = ox.minimize(loss, task.params, ox.ssbroyden(), **options)
        assert result.status is ox.Status.TARGET_REACHED, seed


@pytest.mark.parametrize("method", [ox.lbfgs, ox.conjugate_gradient, ox.newton_cg])
def test_a_million_weights(method):
    def loss(w):
        return jnp.sum(jnp.linspace(1, 10, w.size) * (w - 1) ** 2)

    result = ox.minimize(loss, jnp.zeros(10**6), method(), target=1e-3)
    assert result.status is ox.Status.TARGET_REACHED


@pytest.mark.parametrize(
    ("method", "instead"),
    [(ox.bfgs, "lbfgs"), (ox.ssbfgs, "lbfgs"), (ox.ssbroyden, "lbfgs"), (ox.newton, "newton_cg")],
)
def test_a_dense_method_refuses_too_many_weights(method, instead):
    with pytest.raises(ValueError, match=rf"1,000,000 weights.*16,384.*ox\.{instead}\("):
        method().init(jnp.zeros(10**6))
    with pytest.raises(ValueError, match="3 weights"):
        method(max_size=2).init(jnp.zeros(3))


def update(optimizer, **keywords):
    return optimizer.update(1.0, optimizer.init(1.0), 1.0, **keywords)


BAD_CALLS = {
    "`value_fn` is None": lambda: update(ox.bfgs()),
    "got a `batch`": lambda: update(ox.bfgs(), value_fn=lambda w, data: w, batch=np.ones(2)),
    "one real number": lambda: update(ox.lbfgs(), value_fn=lambda w: jnp.ones(2) * w),
    "holds no weights": lambda: ox.scale_by_bfgs().update(1.0, ox.scale_by_bfgs().init(1.0)),
    "optax.freeze": lambda: optax.masked(ox.bfgs(), [True, False]).init([1.0, 2.0]),
    "complex": lambda: ox.conjugate_gradient().init(0j),
    "`memory_size` must be in": lambda: ox.lbfgs(0),
    'static_args="memory_size"': lambda: ox.minimize(
        jnp.square, 1.0, optax.inject_hyperparams(ox.lbfgs)()
    ),
    "`formula` must be a function": lambda: ox.conjugate_gradient("fletcher_reeves"),
    "`curv_rtol` must be in": lambda: ox.scale_by_wolfe_linesearch(curv_rtol=1.0),
    "`tolerance` must be in": lambda: ox.scale_by_brent_linesearch(-1.0),
    "`initial_damping` must be in": lambda: ox.scaled_conjugate_gradient(-1.0),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_CALLS[message]()
