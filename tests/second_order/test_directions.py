"""The defining property of each direction, against formulas written out in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optax_ext as ox
from tests.helpers import flat, relative_error, train

TOLERANCE = {np.float32: 2e-3, np.float64: 1e-10}
FORMULAS = [ox.polak_ribiere, ox.fletcher_reeves, ox.hestenes_stiefel, ox.dai_yuan, ox.hager_zhang]


def positive_definite(size, seed=0, condition=30):
    basis = np.linalg.qr(np.random.default_rng(seed).normal(size=(size, size)))[0]
    return basis * np.geomspace(1, condition, size) @ basis.T


def quadratic(w, batch):
    return w @ batch[0] @ w / 2 - batch[1] @ w


def broyden_update(name, matrix, s, y, g):
    hy = matrix @ y
    b, h = (s @ g) ** 2 / (g @ matrix @ g) / (y @ s), y @ hy / (y @ s)
    tau, phi = 1 if name == "bfgs" else min(1, 1 / b), 1
    if name == "ssbroyden":
        a = b * h - 1
        rho = min(1, 1 / (b * (1 + np.sqrt(a / (1 + a)))))
        theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
        sigma = 1 + a * theta
        q, phi = abs(sigma) ** (1 / (1 - len(s))), (1 - theta) / sigma
        tau = min(q * tau, sigma) if theta <= 0 else tau * min(q, 1 / theta)
    v = s / (y @ s) - hy / (y @ hy)
    inner = matrix - np.outer(hy, hy) / (y @ hy) + phi * (y @ hy) * np.outer(v, v)
    return inner / tau + np.outer(s, s) / (y @ s)


def from_pairs(pairs):
    """BFGS in its product form, from the scaled identity of the newest pair."""
    s, y = pairs[-1]
    matrix = (s @ y) / (y @ y) * np.eye(len(s))
    for s, y in pairs:
        projection = np.eye(len(s)) - np.outer(s, y) / (s @ y)
        matrix = projection @ matrix @ projection.T + np.outer(s, s) / (s @ y)
    return matrix


@pytest.mark.parametrize("name", ["bfgs", "ssbfgs", "ssbroyden", "lbfgs", "one_step_secant"])
def test_quasi_newton_directions_follow_their_formulas(name, dtype):
    hessian, rng = positive_definite(40, condition=300), np.random.default_rng(1)
    link, w = getattr(ox, f"scale_by_{name}")(), rng.normal(size=40).astype(dtype)
    state, pairs, matrix, last = link.init(w), [], None, None
    for _ in range(36):  # Enough to fold the waiting corrections twice.
        g = (hessian @ w + w**3).astype(dtype)
        direction, state = link.update(g, state, w)
        if last is not None:
            s, y = flat(w) - last[0], flat(g) - last[1]
            pairs.append((s, y))
            if name in ("lbfgs", "one_step_secant"):
                matrix = from_pairs(pairs[-10 if name == "lbfgs" else -1 :])
            else:
                matrix = (s @ y) / (y @ y) * np.eye(40) if matrix is None else matrix
                matrix = broyden_update(name, matrix, s, y, last[1])
            assert relative_error(direction, matrix @ g) < TOLERANCE[dtype]
        last = flat(w), flat(g)
        exact = g @ direction / (direction @ hessian @ direction)
        w = np.asarray(w - rng.uniform(0.5, 1.2) * exact * direction, dtype)


@pytest.mark.parametrize("name", ["bfgs", "ssbfgs", "ssbroyden", "lbfgs", "one_step_secant"])
@given(seed=st.integers(0, 2**31), power=st.integers(-8, 8))
def test_the_secant_equation_holds_for_any_step(name, seed, power, dtype):
    hessian, link = 10.0**power * positive_definite(5, seed), getattr(ox, f"scale_by_{name}")()
    path = np.random.default_rng(seed).normal(size=(5, 5)).astype(dtype)
    grads = (path @ hessian).astype(dtype)
    state = link.init(path[0])
    for w, g in zip(path[:-1], grads, strict=False):
        _, state = link.update(g, state, w, grad=g)
    h_y, _ = link.update(grads[-1] - grads[-2], state, path[-1], grad=grads[-1])
    assert relative_error(h_y, path[-1] - path[-2]) < TOLERANCE[dtype]


@pytest.mark.parametrize("link", [ox.scale_by_bfgs(), ox.scale_by_lbfgs()], ids=["bfgs", "lbfgs"])
def test_a_pair_without_positive_curvature_is_skipped(link):
    state = link.init(0.0)
    for w, g in [(0.0, -4.0), (1.0, -2.0), (2.0, -3.0)]:
        direction, state = link.update(g, state, w)
    assert direction == pytest.approx(-3 / 2)


@pytest.mark.parametrize("method", [ox.bfgs, ox.ssbroyden, ox.lbfgs])
def test_a_new_batch_is_not_taken_for_curvature(method, x64):
    unit_first = ox.scale_by_wolfe_linesearch(min_first_step=1.0, max_first_step=1.0)
    # The batch moves the minimum and leaves the curvature at 4, so every later step is exact.
    loss, optimizer = (
        ox.least_squares(lambda w, centre: 2**0.5 * (w - centre)),
        method(linesearch=unit_first),
    )
    w, state = 0.0, optimizer.init(0.0)
    for index, centre in enumerate(np.array([[9.0], [2.0], [-30.0], [5.0]])):
        value, grad = jax.value_and_grad(loss)(w, centre)
        step, state = optimizer.update(
            grad, state, w, value=value, grad=grad, value_fn=loss, batch=centre
        )
        w += step
        if index:
            assert (w, state[-1].evaluations) == (pytest.approx(centre[0], rel=1e-12), 1)


def directions(gradients, *settings):
    link = ox.scale_by_conjugate_gradient(*settings)
    state = link.init(np.zeros(2))
    for g in gradients:
        direction, state = link.update(np.array(g, float), state)
    return direction


@pytest.mark.parametrize("scale", [1.0, 1e-25, 1e25])
@pytest.mark.parametrize(
    ("formula", "beta"), [*zip(FORMULAS, [3 / 4, 5 / 4, 3 / 2, 5 / 2, 13 / 2], strict=True)]
)
def test_formulas_by_hand(formula, beta, scale):
    direction = directions(scale * np.array([[2, 0], [1, 2]]), formula, None)
    assert direction / scale == pytest.approx([1 + 2 * beta, 2])


def test_restarts():
    assert directions([(2e-4, 0), (0, 1e-4)], ox.fletcher_reeves) == pytest.approx([5e-5, 1e-4])
    assert directions([(1, 0), (-0.5, 0.1)], ox.polak_ribiere, None) == pytest.approx([-0.5, 0.1])
    assert directions([(2, 0), (1, 2)]) == pytest.approx([1, 2])  # Powell's test.
    assert directions([(2, 1), (2, 1)], ox.fletcher_reeves, None) == pytest.approx([2, 1])


@pytest.mark.parametrize(
    "optimizer",
    [
        # Slopes find a parabola's minimum exactly, and values only to half of the digits.
        *(
            ox.conjugate_gradient(f, linesearch=ox.scale_by_wolfe_linesearch(curv_rtol=1e-10))
            for f in FORMULAS
        ),
        ox.scaled_conjugate_gradient(1e-12),
    ],
    ids=[*(formula.__name__ for formula in FORMULAS), "scaled"],
)
def test_conjugate_directions_end_a_quadratic_in_n_steps(optimizer, x64):
    hessian, rhs = positive_definite(6), np.arange(6.0)
    path, _ = train(quadratic, optimizer, np.zeros(6), 6, (hessian, rhs))
    steps, solution = np.diff(path, axis=0), np.linalg.solve(hessian, rhs)
    products = steps @ hessian @ steps.T
    lengths = np.sqrt(np.diag(products))
    assert products / np.outer(lengths, lengths) == pytest.approx(np.eye(6), abs=1e-3)
    assert relative_error(path[6], solution) < 1e-6 < relative_error(path[5], solution)


NEWTON = ox.newton()


@given(seed=st.integers(0, 2**31), power=st.integers(-8, 8))
def test_newton_ends_a_quadratic_in_one_step(seed, power, dtype):
    units = np.geomspace(1e-3, 1e3, 40)
    hessian = 10.0**power * positive_definite(40, seed) * np.outer(units, units)
    solution = np.random.default_rng(seed).normal(size=40) / units
    result = ox.minimize(
        quadratic, np.zeros(40), NEWTON, batch=(hessian, hessian @ solution), max_steps=1
    )
    assert relative_error(result.params * units, solution * units) < 300 * np.finfo(dtype).eps
    assert result.state[-1].evaluations == 1


@pytest.mark.parametrize("start", [(1.0, 0.0), (0.0, 0.0)])
def test_newton_leaves_a_saddle(start, dtype):
    result = ox.minimize(lambda p: p[0] ** 2 - p[1] ** 2 + p[1] ** 4, start, NEWTON)
    assert result.value == pytest.approx(-0.25)


def test_newton_leaves_a_maximum():
    assert ox.minimize(jnp.cos, 0.0, NEWTON).value == pytest.approx(-1)


def test_newton_cg_solves_more_exactly_as_the_gradient_falls(x64):
    hessian = positive_definite(30, condition=1000)
    path, _ = train(
        quadratic, ox.newton_cg(), np.linalg.solve(hessian, np.ones(30)), 7, (hessian, np.zeros(30))
    )
    errors = np.linalg.norm(np.array(path) @ hessian, axis=1) / 30**0.5
    assert np.all(errors[1:] <= np.maximum(np.minimum(0.1, errors**0.5) * errors, 1e-12)[:-1])


@pytest.mark.parametrize("link", [ox.scale_by_bfgs, ox.scale_by_lbfgs, ox.scale_by_newton])
def test_a_direction_works_before_a_plain_rate(link):
    hessian, optimizer = positive_definite(4), optax.chain(link(), optax.scale(-0.5))
    path, _ = train(quadratic, optimizer, jnp.ones(4), 40, (hessian, np.zeros(4)))
    assert np.abs(path[-1]).max() < 1e-5
