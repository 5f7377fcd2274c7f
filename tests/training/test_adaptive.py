"""Points that follow the weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from optax_ext.flax import MLP
from tests.helpers import flat

POINTS = np.linspace(0, 1, 4000, dtype="f")
# The residual of the first term is large on a tenth of the points.
BUMP = ox.least_squares(
    {"inside": lambda w, x: w * jnp.where(x < 0.1, 1.0, 0.0), "edge": lambda w, x: (w - x, w + x)},
    weights={"inside": 7.0},
)
BATCH = {"inside": POINTS, "edge": POINTS[:3]}


def draw(key):
    return {"inside": jax.random.uniform(key, (4000,))}


def test_the_residuals_have_a_row_for_each_example_and_no_weight():
    residuals = BUMP.residuals(2.0, BATCH)
    assert np.array_equal(residuals["inside"], 2.0 * (POINTS < 0.1)[:, None])
    assert np.allclose(residuals["edge"], np.c_[2 - POINTS[:3], 2 + POINTS[:3]])


def test_a_share_of_the_points_moves_in_proportion_to_the_residuals():
    moved = ox.adaptive_points(BUMP, draw, share=0.1)(
        jax.random.key(0), jnp.float32(1), jax.tree.map(jnp.asarray, BATCH)
    )
    assert list(moved) == ["inside"]
    new = moved["inside"][moved["inside"] != POINTS]
    assert len(new) == len(np.unique(new)) == 400
    # The chances are 10.5 on the bump and 0.5 elsewhere, and the pool hardly runs out.
    assert np.mean(new < 0.1) == pytest.approx(1.05 / 1.5, abs=0.08)


def test_zero_residuals_and_a_single_term():
    loss = ox.least_squares(lambda w, x: w * x)
    resample = ox.adaptive_points(loss, lambda key: draw(key)["inside"], share=1)
    moved = resample(jax.random.key(0), jnp.float32(0), jnp.asarray(POINTS) + 5)
    assert moved.mean() == pytest.approx(0.5, abs=0.03)


def test_resample_sees_the_weights_and_may_give_one_term():
    loss = ox.least_squares({"moving": lambda w, x: w - x, "fixed": lambda w, x: w - x})
    batch = {"moving": np.zeros(2, "f"), "fixed": np.full(3, 8, "f")}

    def resample(key, w):
        return {"moving": jnp.full(2, w + 2)}

    # Each step goes to the mean of the two terms' points: 4, then (6 + 8) / 2, then (9 + 8) / 2.
    options = {"batch": batch, "resample": resample, "resample_every": 1, "max_steps": 3}
    assert ox.minimize(loss, 0.0, optax.sgd(0.25), **options).params == pytest.approx(8.5)


def test_a_resumed_run_keeps_its_points():
    batch = jax.tree.map(jnp.asarray, BATCH)

    def train(**options):
        points = {"batch": batch, "resample": ox.adaptive_points(BUMP, draw), "resample_every": 4}
        return ox.minimize(BUMP, 1.0, optax.sgd(0.01), **points, **options)

    whole, resumed = train(max_steps=23), train(max_steps=23, resume=train(max_steps=10))
    assert np.array_equal(flat(resumed.params), flat(whole.params))
    assert np.array_equal(batch["inside"], POINTS)


def test_a_loss_that_rises_with_the_points_does_not_end_the_run():
    def harder(key, w, points):
        return jnp.where(points < 1, 1.1 * points, 2)

    loss = ox.least_squares(lambda w, x: jnp.stack([w - 1, x]))
    options = {"batch": np.full(2, 1e-3), "resample": harder, "resample_every": 1, "max_steps": 200}
    assert ox.minimize(loss, 0.0, optax.sgd(0.05), **options).steps == 200


@pytest.mark.thorough
def test_points_that_follow_the_residuals_find_a_narrow_peak(x64):
    def peak(x):
        return 1 / (1 + (100 * (x - 0.3)) ** 2)

    def points(key):
        return jax.random.uniform(key, (250,), minval=-1)

    model, grid = MLP([14, 14, 1]), np.linspace(-1, 1, 4001)
    params = optax.tree.cast(model.init(jax.random.key(0), grid[:1]), float)
    loss = ox.least_squares(lambda w, x: model.apply(w, x[None]) - peak(x))
    options = {"batch": points(jax.random.key(1)), "max_steps": 150}
    moving = ox.minimize(
        loss, params, resample=ox.adaptive_points(loss, points), resample_every=1, **options
    )
    fixed = ox.minimize(loss, params, ox.levenberg_marquardt(corrections=8), **options)
    assert moving.method == "levenberg_marquardt"
    assert loss(moving.params, grid) < loss(fixed.params, grid) / 100


def test_bad_arguments():
    with pytest.raises(ValueError, match="Pass the first as `batch`"):
        ox.minimize(BUMP, 1.0, resample=ox.adaptive_points(BUMP, draw))
    with pytest.raises(TypeError, match="least_squares"):
        ox.adaptive_points(lambda w: w, draw)
    with pytest.raises(ValueError, match="share"):
        ox.adaptive_points(BUMP, draw, share=0)
