"""Second derivatives are right for every model that `jax.grad` handles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ext as ox
from optax_ext.curvature.derivatives import hessian_product
from optax_ext.curvature.jacobian import Linearization
from tests.helpers import relative_error


def on_host(function, x):
    return jax.pure_callback(
        function, jax.ShapeDtypeStruct((), x.dtype), x, vmap_method="sequential"
    )


def bisected_sine(x):
    def halve(_, ends):
        middle = sum(ends) / 2
        is_low = middle < jnp.sin(x)
        return jnp.where(is_low, middle, ends[0]), jnp.where(is_low, ends[1], middle)

    return jax.lax.fori_loop(0, 60, halve, (-jnp.ones_like(x), jnp.ones_like(x)))[0]


def sine_with(forward, backward):
    sine = jax.custom_vjp(lambda x: jnp.sin(x))
    sine.defvjp(lambda x: forward(sine, x), lambda kept, g: (backward(kept, g),))
    return sine


EXACT = {
    "plain rule": sine_with(lambda _, x: (jnp.sin(x), x), lambda x, g: g * jnp.cos(x)),
    "rule that calls itself": sine_with(lambda f, x: (f(x), x), lambda x, g: g * jnp.cos(x)),
    "rule that clips": sine_with(
        lambda _, x: (jnp.sin(x), x), lambda x, g: jnp.clip(g, -1e9, 1e9) * jnp.cos(x)
    ),
}
OPAQUE = {
    "callback": sine_with(lambda f, x: (f(x), x), lambda x, g: g * on_host(np.cos, x)),
    "bisection": sine_with(
        lambda _, x: (bisected_sine(x), bisected_sine(x + np.pi / 2)), lambda cos, g: g * cos
    ),
}
SINES = EXACT | OPAQUE


def hessian(loss, w):
    def whole(w):
        return jax.vmap(hessian_product(loss, w))(jnp.eye(len(w), dtype=w.dtype))

    return np.asarray(jax.jit(whole)(w))


@pytest.mark.parametrize("name", SINES)
def test_the_hessian_of_weights_of_very_different_sizes(name):
    def loss(w):
        return w[0] ** 2 + SINES[name](3 * w[1] + np.pi / 2)

    found = hessian(loss, jnp.array([1000, 0.001]))
    assert found == pytest.approx(np.diag([2, -9]), rel=1e-5 if name in EXACT else 2e-3)


def test_differences_find_the_scale_of_a_weight():
    @jax.jit
    def curvature(w, unit):
        product = hessian_product(lambda w: OPAQUE["callback"](w[0] / unit + 1), w[None])
        return product(jnp.ones(1))[0] * unit**2

    for w, unit in [(0, 1), (1e-10, 1), (1e-9, 1e-9), (0, 1e-6), (1e6, 1e6), (100, 1)]:
        found = curvature(jnp.float32(w), jnp.float32(unit))
        assert found == pytest.approx(-np.sin(w / unit + 1), rel=2e-3), (w, unit)


def by_differences(loss, w):
    with jax.enable_x64(True):
        w, grad = np.array(w, float), jax.jit(jax.grad(loss))
        return np.array([(grad(w + h) - grad(w - h)) / 2e-6 for h in 1e-6 * np.eye(len(w))])


@pytest.mark.parametrize(
    "loss",
    [
        lambda w: jax.scipy.special.gammainc(w[0], w[1]),
        lambda w: jnp.sum(1 / (1 + (np.array([0, 1, 3], "f") / w[0]) ** w[1])),
    ],
    ids=["a primitive with one derivative", "a power of zero"],
)
def test_the_hessian_where_jax_has_none(loss):
    w = jnp.array([2, 1.5])
    assert relative_error(hessian(loss, w), by_differences(loss, w)) < 2e-3


@pytest.mark.parametrize("name", SINES)
def test_the_residuals_along_a_step(name):
    terms = ox.least_squares(lambda w: SINES[name](w[0] * w[1])).bind().values()
    w, step = jnp.array([1000, 0.001]), jnp.array([0, 2e-4])
    found = jax.jit(lambda w: Linearization(list(terms), w, "auto").push_twice(step))(w)
    expected = [0.2 * np.cos(1), -0.04 * np.sin(1)]
    assert np.ravel(found) == pytest.approx(expected, rel=1e-5 if name in EXACT else 1e-2)


@pytest.mark.parametrize("link", [ox.scale_by_newton, ox.scale_by_newton_cg])
def test_newtons_direction_for_a_plain_loss_with_a_custom_vjp(link):
    def loss(w):
        return w[0] ** 2 - EXACT["rule that calls itself"](3 * w[1])

    w = jnp.array([1000, 0.3])
    grad = jax.grad(loss)(w) * jnp.array([0.0, 1.0])
    direction, _ = link().update(grad, link().init(w), w, value_fn=loss)
    assert direction[1] == pytest.approx(-1 / (3 * np.tan(0.9)), rel=1e-4)
