import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ext as ox

POINTS = np.array([1.0, 2.0, 3.0])


def line(w, x):
    return w * x


def test_the_mean_runs_over_all_entries_of_any_pytree(dtype):
    loss = ox.least_squares(lambda w, e: {"one": w * e["x"], "two": (w - e["y"], 1)})
    value = loss(dtype(2), {"x": np.array([[1, 2], [3, 4]]), "y": np.array([0, 5])})
    assert value.dtype == dtype
    assert value == pytest.approx((4 + 16 + 36 + 64 + 4 + 9 + 1 + 1) / 8)


def test_no_data_and_l2():
    loss = ox.least_squares(lambda p: p["a"] - 1, l2=0.5)
    assert loss({"a": jnp.array([2.0, 4.0]), "b": 3.0}) == (1 + 9) / 2 + 0.5 * (4 + 16 + 9)


@pytest.mark.parametrize("prior", [{}, {"prior": None}])
def test_terms_have_their_own_lengths_and_weights(prior):
    loss = ox.least_squares(
        {"long": line, "short": line, "prior": lambda w: w - 5}, weights={"short": 10.0}
    )
    batch = {"long": POINTS, "short": POINTS[:1], **prior}
    assert loss.terms(2.0, batch) == pytest.approx({"long": 56 / 3, "short": 4, "prior": 9})
    assert loss(2.0, batch) == pytest.approx(56 / 3 + 40 + 9)


def test_context_reaches_the_functions_that_take_it(compilations):
    loss = ox.least_squares(
        {
            "last": lambda w, x, c: c["gain"] * w * x,
            "named": lambda w, x, *, context: context["gain"] + x,
            "no data": lambda w, c: c["gain"] - w,
            "none": line,
            "default": lambda w, x, factor=3.0: factor * x,
        },
        weights=lambda c: {"none": c["weight"]},
    )
    batch = dict.fromkeys(["last", "named", "none", "default"], POINTS[:1])
    assert float(loss(2.0, batch, {"gain": 5.0, "weight": 0.5})) == 100 + 36 + 9 + 2 + 9
    compilations.clear()
    assert float(loss(2.0, batch, {"gain": 1.0, "weight": 2.0})) == 4 + 4 + 1 + 8 + 9
    assert not compilations


def test_partials_and_compiled_functions():
    scaled = functools.partial(lambda w, x, gain: gain * w * x, gain=2.0)
    assert ox.least_squares(scaled)(1.0, POINTS[:1]) == 4
    assert jax.jit(ox.least_squares(jax.jit(line)))(3.0, POINTS[:1]) == 9


def test_a_batch_in_chunks_has_the_same_value_and_gradient(x64):
    x = np.linspace(0, 1, 70_001)
    value, grad = jax.value_and_grad(ox.least_squares(line))(2.0, x)
    assert (value, grad) == pytest.approx((4 * np.mean(x**2),) * 2, rel=1e-12)


def test_half_precision_residuals_are_squared_in_float32():
    assert ox.least_squares(lambda w: w)(jnp.float16(1000)) == 1e6


TERMS = ox.least_squares({"a": line, "b": line})
BAD_CALLS = {
    r"batch\[0\]` has 3, `batch\[1\]` has 2": lambda: ox.least_squares(line)(
        1.0, (POINTS, POINTS[:2])
    ),
    "`batch` is empty": lambda: ox.least_squares(line)(1.0, POINTS[:0]),
    r"batch\['k'\]` has no leading axis.*context": lambda: ox.least_squares(line)(1.0, {"k": 2.0}),
    "Pass `batch`": lambda: ox.least_squares(line)(1.0),
    "takes no data": lambda: ox.least_squares(lambda w: w)(1.0, POINTS),
    "Pass `context`": lambda: ox.least_squares(lambda w, x, c: w)(1.0, POINTS),
    "term 'b'.*Pass `batch`": lambda: TERMS(1.0, {"a": POINTS}),
    r"keys are the terms.*has \['c'\]": lambda: TERMS(1.0, {"c": POINTS}),
    "keys are the terms.*is a tuple": lambda: TERMS(1.0, (POINTS, POINTS)),
    "`weights` must be a dict": lambda: ox.least_squares({"a": line}, weights={"b": 1.0}),
    r"weights\['a'\]` must be in": lambda: ox.least_squares({"a": line}, weights={"a": -1.0}),
    "there is one function": lambda: ox.least_squares(line, weights={"a": 1.0}),
    "`l2` must be in": lambda: ox.least_squares(line, l2=-1.0),
    "must be a function": lambda: ox.least_squares(POINTS),
    "empty dict": lambda: ox.least_squares({}),
    "no residuals": lambda: ox.least_squares(lambda w: None)(1.0),
    "complex residuals": lambda: ox.least_squares(lambda w: w * 1j)(1.0),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_CALLS[message]()
