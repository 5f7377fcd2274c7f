"""Every way of computing a step gives the step of a plain dense solve."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optax_ext as ox
from optax_ext import sizes
from optax_ext.curvature import tall
from optax_ext.curvature.jacobian import Linearization
from optax_ext.curvature.outer_products import Outer
from optax_ext.flax import MLP
from tests import models
from tests.helpers import DenseReference, flat, random_tree, relative_error, training_step

DAMPING = 0.2
TOLERANCE = {np.float32: 2e-5, np.float64: 1e-12}
MODELS = models.FACTORED | models.UNFACTORED


def examples(shapes, count, dtype, seed=1):
    return random_tree([(count, *shape) for shape in shapes], dtype, seed)


def examples_for(side, params, shapes, dtype):
    return examples(shapes, 5 if side == "wide" else flat(params).size + 3, dtype)


def first_step(loss, params, batch, updates=None, **settings):
    optimizer = ox.levenberg_marquardt(DAMPING, **settings)
    grad = jax.grad(loss)(params, batch)
    step, state = optimizer.update(
        grad if updates is None else updates,
        optimizer.init(params),
        params,
        grad=grad,
        value_fn=loss,
        batch=batch,
    )
    assert state.accepted
    assert state.evaluations == 1
    return step


def check_step(function, params, batch, dtype, l2=0.0, geodesic=True, **settings):
    step = first_step(ox.least_squares(function, l2), params, batch, geodesic=geodesic, **settings)
    expected = DenseReference([(function, batch, 1.0)], params, l2).step(DAMPING, geodesic)
    assert relative_error(step, expected) < TOLERANCE[dtype]


@pytest.mark.thorough
@pytest.mark.parametrize("side", [pytest.param("tall", marks=pytest.mark.slow), "wide"])
@pytest.mark.parametrize("name", MODELS)
def test_models(name, side, x64):
    function, params, shapes = MODELS[name](np.float64)
    check_step(function, params, examples_for(side, params, shapes, np.float64), np.float64)


@pytest.mark.thorough
@pytest.mark.parametrize("side", ["tall", "wide"])
@pytest.mark.parametrize("name", ["linen, three outputs", "nnx", "equinox", "laplacian"])
def test_models_in_float32(name, side):
    function, params, shapes = MODELS[name](np.float32)
    check_step(function, params, examples_for(side, params, shapes, np.float32), np.float32)


@pytest.mark.parametrize("side", ["tall", "wide"])
@pytest.mark.parametrize(
    "settings", [{"jacobian": "forward"}, {"l2": 0.1}, {"geodesic": False}], ids=str
)
def test_settings(settings, side, dtype):
    function, params, shapes = models.linen_three_outputs(dtype)
    check_step(function, params, examples_for(side, params, shapes, dtype), dtype, **settings)


@pytest.mark.thorough
@pytest.mark.parametrize("count", [2501, 33_000])
def test_chunks_that_do_not_divide_the_examples(count, x64):
    function, params, shapes = models.linen_mlp(np.float64)
    batch = examples(shapes, count, np.float64)
    gradient = jax.jit(jax.vmap(jax.grad(lambda p, e: function(p, e)[0]), (None, 0)))(params, batch)
    jacobian = np.hstack([np.reshape(leaf, (count, -1)) for leaf in jax.tree.leaves(gradient)])
    residuals = flat(jax.vmap(function, (None, 0))(params, batch))
    normal = jacobian.T @ jacobian
    damped = normal + DAMPING * np.trace(normal) * np.eye(len(normal))

    step = first_step(ox.least_squares(function), params, batch, geodesic=False)
    assert relative_error(step, -np.linalg.solve(damped, jacobian.T @ residuals)) < 1e-12


@pytest.mark.parametrize(
    "name", ["laplacian", pytest.param("linen, three outputs", marks=pytest.mark.thorough)]
)
def test_kept_rows_give_the_products_of_plain_autodiff(name, dtype, monkeypatch):
    monkeypatch.setattr(tall, "_chunk_length", lambda *_: 16)
    function, params, shapes = MODELS[name](dtype)
    batch = examples(shapes, 37, dtype)
    (term,) = ox.least_squares(function).squares_at(params, batch, None)
    rows = jax.jacrev(lambda p: jax.vmap(function, (None, 0))(p, batch).ravel())(params)
    jacobian = np.hstack([np.reshape(x, (len(x), -1)) for x in jax.tree.leaves(rows)])
    jacobian = jacobian[:, tall.column_order(params)] / len(jacobian) ** 0.5
    vector = random_tree([(len(jacobian),)], dtype)[0]

    @jax.jit
    def products(params):
        kept = tall.Rows.of(term, "reverse", params)
        return jnp.triu(kept.normal_matrix()), kept.pull(vector)

    matrix, pulled = products(params)
    assert relative_error(matrix, np.triu(jacobian.T @ jacobian)) < TOLERANCE[dtype]
    assert relative_error(pulled, vector @ jacobian) < TOLERANCE[dtype]


def test_an_accelerator_takes_a_million_examples_in_few_chunks(monkeypatch):
    function, params, shapes = models.linen_mlp(np.float32)
    loss, batch = ox.least_squares(function), examples(shapes, 10**6, np.float32)
    (term,) = loss.squares_at(params, batch, None)

    def chunks():
        traced = jax.make_jaxpr(lambda p: tall.normal_matrix(term, "reverse", p))(params)
        return max([eqn.params["length"] for eqn in traced.eqns if "length" in eqn.params] or [1])

    assert chunks() > 50
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert chunks() <= 5
    check_step(function, params, examples(shapes, 301, np.float32), np.float32)


@pytest.mark.parametrize(("jacobian", "mode"), [("auto", "forward"), ("reverse", "reverse")])
def test_one_example_with_many_residuals(jacobian, mode, x64):
    function, params, shapes = models.FACTORED["by hand"](np.float64)
    batch = examples(shapes, 300, np.float64)
    loss = ox.least_squares(lambda p: jax.vmap(function, (None, 0))(p, batch))

    assert Linearization(list(loss.bind(None, None).values()), params, jacobian).modes == [mode]
    expected = DenseReference([(function, batch, 1.0)], params).step(DAMPING, geodesic=True)
    assert relative_error(first_step(loss, params, None, jacobian=jacobian), expected) < 1e-12


@pytest.mark.thorough
@pytest.mark.parametrize("count", [6, 700], ids=["wide", "tall"])
def test_terms_that_use_different_weights_differently(count, x64):
    laplacian, params, shapes = models.laplacian(np.float64)
    functions = {
        "pde": laplacian,
        "edge": lambda p, e: jnp.tanh(jnp.tanh(e[0] @ p["first"]) @ p["hidden"])[:2] - e[1],
        "prior": lambda p, e: p["last"][:3] - e[1],
    }
    counts, weights = (
        {"pde": count, "edge": 4, "prior": 1},
        {"pde": 1.0, "edge": 10.0, "prior": 0.5},
    )
    batch = {key: examples(shapes, n, np.float64, seed=n) for key, n in counts.items()}

    step = first_step(ox.least_squares(functions, 0.01, weights=weights), params, batch)
    reference = DenseReference([(functions[k], batch[k], weights[k]) for k in counts], params, 0.01)
    assert relative_error(step, reference.step(DAMPING, geodesic=True)) < 1e-12


@pytest.mark.parametrize("side", ["tall", "wide"])
def test_marquardt_scaling(side, x64):
    function, params, shapes = models.linen_mlp(np.float64)
    batch = examples_for(side, params, shapes, np.float64)
    reference = DenseReference([(function, batch, 1.0)], params, l2=0.3)
    expected = reference.solve(DAMPING * (np.diag(reference.normal) + 0.3), reference.half_gradient)
    loss = ox.least_squares(function, l2=0.3)
    step = first_step(loss, params, batch, scaling="marquardt", geodesic=False)
    assert relative_error(step, expected) < 1e-12


@pytest.mark.thorough
@pytest.mark.parametrize("l2", [0.0, 0.05])
@pytest.mark.parametrize("side", ["tall", "wide"])
def test_incoming_updates_are_the_right_hand_side(side, l2, dtype):
    function, params, shapes = models.FACTORED["by hand"](dtype)
    batch, loss = examples_for(side, params, shapes, dtype), ox.least_squares(function, l2)
    reference = DenseReference([(function, batch, 1.0)], params, l2)
    damping = DAMPING * np.trace(reference.normal)
    grad = jax.grad(loss)(params, batch)

    for shape in (lambda g: 0.3 * g, lambda g: jnp.clip(g, -0.05, 0.05)):
        updates = jax.tree.map(shape, grad)
        step = first_step(loss, params, batch, updates, geodesic=False)
        assert relative_error(step, reference.solve(damping, flat(updates) / 2)) < TOLERANCE[dtype]

    # A zeroed leaf leaves the system, and is not merely masked afterwards.
    updates = grad | {"hidden": jnp.zeros_like(grad["hidden"])}
    free = flat(updates) != 0
    normal = reference.normal[np.ix_(free, free)]
    damped = normal + (l2 + DAMPING * np.trace(normal)) * np.eye(len(normal))
    step = flat(first_step(loss, params, batch, updates, geodesic=False))
    assert not step[~free].any()
    expected = -np.linalg.solve(damped, flat(updates)[free] / 2)
    assert relative_error(step[free], expected) < TOLERANCE[dtype]


def test_a_clipped_gradient_survives_little_damping_in_float32():
    matrix, targets = random_tree([(6, 200), (6,)])
    loss = ox.least_squares(lambda w, e: e[0] @ w - e[1])
    optimizer, params = ox.levenberg_marquardt(1e-7), jnp.zeros(200)
    updates = 0.37 * jax.grad(loss)(params, (matrix, targets))
    step, _ = optimizer.update(
        updates, optimizer.init(params), params, value_fn=loss, batch=(matrix, targets)
    )
    assert relative_error(step, 0.37 * np.linalg.pinv(matrix) @ targets) < 1e-4


@given(seed=st.integers(0, 2**31), count=st.sampled_from([3, 40]), power=st.integers(-8, 8))
def test_a_linear_step_is_ridge_regression(seed, count, power, x64):
    matrix, targets, params = random_tree([(count, 9), (count,), (9,)], np.float64, seed)
    step = first_step(LINEAR, params, (10.0**power * matrix, 10.0**power * targets))
    ridge = np.sqrt(DAMPING * np.sum(matrix**2)) * np.eye(9)
    wanted = np.concatenate([targets - matrix @ params, np.zeros(9)])
    assert relative_error(step, np.linalg.lstsq(np.vstack([matrix, ridge]), wanted)[0]) < 1e-12


LINEAR = ox.least_squares(lambda w, example: example[0] @ w - example[1])


@pytest.mark.parametrize("name", models.FACTORED)
def test_dense_kernels_stay_factored(name):
    function, params, shapes = models.FACTORED[name](np.float32)
    terms = list(ox.least_squares(function).bind(examples(shapes, 5, np.float32), None).values())
    (blocks,) = jax.eval_shape(lambda p: Linearization(terms, p, "auto").blocks_at(p), params)
    assert isinstance(blocks[np.argmax([leaf.size for leaf in jax.tree.leaves(params)])], Outer)


def scratch_bytes(loss, optimizer, params, batch):
    step = jax.jit(training_step(loss, optimizer))
    compiled = step.lower(params, jax.eval_shape(optimizer.init, params), batch).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("count", "hidden", "megabytes"),
    [(2048, [2048, 2048, 2048, 1024], 1000), (1_000_000, [27, 27], 300), (2, [800], 2)],
    ids=["ten million weights", "a million examples", "two residuals"],
)
@pytest.mark.parametrize(
    "clipped", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["alone", "clipped"]
)
def test_the_jacobian_is_never_whole(count, hidden, megabytes, clipped):
    model = MLP([*hidden, 1])
    params = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros(8))
    batch = [jax.ShapeDtypeStruct((count, width), jnp.float32) for width in (8, 1)]
    loss = ox.least_squares(lambda p, e: model.apply(p, e[0]) - e[1])
    optimizer = ox.levenberg_marquardt()
    if clipped:
        optimizer = optax.chain(optax.clip_by_global_norm(1), optimizer)
    assert scratch_bytes(loss, optimizer, params, batch) < megabytes * 1e6


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["linen, three outputs", "laplacian"])
def test_a_gram_matrix_made_in_strips(name, x64, monkeypatch):
    monkeypatch.setattr(sizes, "CPU", sizes.CPU._replace(strip_rows=2))
    function, params, shapes = MODELS[name](np.float64)
    check_step(function, params, examples(shapes, 7, np.float64), np.float64)
