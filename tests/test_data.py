"""Data as users have them give the result of clean arrays, or a refusal that names the leaf."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import linen, nnx

import optax_ext as ox
from optax_ext.data import checked_data
from tests.helpers import flat

STEPS = np.arange(200)
NOISE = np.random.default_rng(0).normal(size=200)
X = np.column_stack([NOISE, STEPS % 3, STEPS % 2])
Y = X @ [1, 2, 3] + np.roll(NOISE, 1)
TABLE = pd.DataFrame({"float": NOISE, "int": pd.array(STEPS % 3, "Int64"), "bool": STEPS % 2 == 1})
LINEAR = ox.least_squares(lambda w, e, context: context[0] * (e[0] @ w - e[1]))
LM = ox.levenberg_marquardt()

CONVERTED = {
    "mixed columns": (TABLE, X),
    "nullable floats": (pd.Series(NOISE, dtype="Float64"), NOISE),
    "objects": (pd.Series(STEPS, dtype=object), STEPS),
    "categories": (pd.Series(STEPS % 3, dtype="category"), STEPS % 3),
    "a column of arrays": (pd.Series(list(X)), X),
    "an index": (pd.RangeIndex(200), STEPS),
    "big-endian": (NOISE.astype(">f8"), NOISE),
    "nothing masked": (np.ma.array(NOISE), NOISE),
}


@pytest.mark.parametrize("name", CONVERTED)
def test_conversions(name):
    given, clean = CONVERTED[name]
    np.testing.assert_array_equal(checked_data(given, "batch"), clean, strict=True)


def first_step(w, batch, context):
    keywords = {"value_fn": LINEAR, "batch": batch, "context": context}
    return LM.update(jnp.ones(3), LM.init(w), w, **keywords)[0]


def plain_step(w, batch, context):
    def loss(w, batch, scale):
        return scale[0] * jnp.mean((batch[0] @ w - batch[1]) ** 2)

    method = ox.lbfgs()
    return method.update(w, method.init(w), w, value_fn=loss, batch=batch, scale=context)[0]


WAYS_IN = {
    "call": LINEAR,
    "terms": LINEAR.terms,
    "update": first_step,
    "plain update": plain_step,
    "minimize": lambda w, b, c: ox.minimize(LINEAR, w, batch=b, context=c, validation=b).params,
    "error bars": lambda w, b, c: ox.predictive_std(jnp.dot, w, b, b[0]),
    "compare": lambda w, b, c: (
        ox.compare(LINEAR, w, {"": LM}, batch=b, context=c, validation=b)[""].result.params
    ),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_pandas_objects_are_their_arrays(way, compilations):
    run, start = WAYS_IN[way], np.array([1.0, -1.0, 0.5])
    expected = run(start, (X, Y), np.array([2.0]))
    compilations.clear()
    found = run(pd.Series(start), (TABLE, pd.Series(Y)), pd.Series([2.0]))
    assert not compilations
    np.testing.assert_array_equal(flat(found), flat(expected))
    with pytest.raises(ValueError, match=r"`batch\[1\]` runs from 1700000000 to"):
        run(start, (X, 1.7e9 + STEPS), np.array([2.0]))


DESTROYED = {
    "seconds": (1.7e9 + STEPS, "steps of 128.*Subtract an offset.*jax_enable_x64"),
    "a day of seconds": (1.7e9 + np.arange(86_400.0), "cannot tell"),
    "shuffled": (1.7e9 + np.random.default_rng(0).permutation(86_400), "cannot tell"),
    "Julian dates": (2.46e6 + np.sort(np.random.default_rng(0).uniform(0, 30, 2000)), "cannot"),
    "with a gap": (np.r_[np.nan, 1.7e9 + STEPS], "cannot tell"),
    "one column": (np.c_[NOISE, 1.7e9 + STEPS], "Column 1 of"),
    "int64": (2**31 + STEPS, "2,147,483,648.*wrap around in int32"),
    "a Python integer": (2**40, "wrap around"),
    "huge": (1e40 * NOISE, "infinite in float32"),
    "huge in the last of many rows": (np.r_[np.ones(1000), 1e40], "infinite in float32"),
    "tiny": (1e-45 * NOISE, "zero in float32"),
    "dates": (pd.Series(pd.date_range("2020", periods=5)), "times.*timedelta64"),
    "dates in a zone": (pd.date_range("2020", periods=5, tz="UTC"), "Timestamp"),
    "durations": (STEPS.astype("timedelta64[s]"), "times"),
    "text": (TABLE.assign(city="Rome"), "holds 'Rome'"),
    "missing": (TABLE.assign(int=pd.array([None] * 200, "Int64")), "holds <NA>"),
    "masked": (np.ma.masked_less(NOISE, 0), "masked entries"),
    "ragged": (pd.Series([[1.0], [1.0, 2.0]]), "same length"),
}


@pytest.mark.parametrize("name", DESTROYED)
def test_refusals(name):
    leaf, cause = DESTROYED[name]
    with pytest.raises((TypeError, ValueError), match=cause) as error:
        checked_data({"t": leaf}, "batch")
    assert "`batch['t']`" in str(error.value)


ORDINARY = {
    "years": np.linspace(1990, 2020, 1_000_000),
    "minutes": 1.66e9 + 60 * STEPS,
    "noise on a level": 1000 + 0.01 * np.random.default_rng(0).normal(size=100_000),
    "SI units": 1e-34 * NOISE,
    "tails of bell curves": np.exp(-((STEPS[:, None] / 20 - np.arange(30)) ** 2)),
    "a constant with rounding": np.sin(NOISE) ** 2 + np.cos(NOISE) ** 2,
    "curves that settle": 20 + np.exp(NOISE[:, None] - np.arange(40)),
    "two close rows": np.array([1.0, 1.0 + 1e-9]),
    "not finite": np.c_[np.full(200, np.nan), np.where(NOISE > 0, np.inf, NOISE), np.zeros(200)],
    "no rows": np.zeros((0, 3)),
    "int32's range": np.array([-(2**31), 2**31 - 1]),
    "bfloat16": NOISE.astype(jnp.bfloat16),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_data_pass(name):
    assert checked_data(ORDINARY[name], "batch") is ORDINARY[name]


def test_float64_keeps_seconds(x64):
    loss = ox.least_squares(lambda w, t: w * (t - 1.7e9))
    assert loss(1.0, 1.7e9 + STEPS) == pytest.approx(np.mean(STEPS**2))


def test_every_argument_is_named():
    seconds, loss = 1.7e9 + STEPS, ox.least_squares(lambda w, t, context: w - t)
    arguments = {"validation": seconds, "context": seconds, "resample": lambda key: seconds}
    for name, value in arguments.items():
        with pytest.raises(ValueError, match=f"`{name}.*cannot tell"):
            ox.minimize(loss, 0.0, **{"batch": NOISE, name: value})


def test_drawn_floats_are_not_cut_to_the_integers_of_the_first_batch():
    options = {"batch": STEPS, "resample": lambda key: jax.random.uniform(key, (200,))}
    with pytest.raises(TypeError, match="cut off the fractions"):
        ox.minimize(ox.least_squares(lambda w, t: w - t), 0.0, ox.sgd(0.1), **options)


def test_arrays_that_a_function_closes_over():
    seconds = 1.7e9 + STEPS
    with pytest.raises(ValueError, match="`seconds`, which the function closes over"):
        ox.least_squares(lambda w: w * (jnp.asarray(seconds) - 1.7e9))(1.0)
    shifted_in_numpy = ox.least_squares(lambda w: w * (seconds - 1.7e9))
    assert shifted_in_numpy(1.0) == pytest.approx(np.mean(STEPS**2))


class Normalised(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.BatchNorm(use_running_average=True)(x)


def normalised_fit(l2=0.0):
    loss = ox.least_squares(lambda v, x: Normalised().apply(v, x) - (2 * x + 1), l2)
    return loss, Normalised().init(jax.random.key(0), X[0, :1])


@pytest.mark.parametrize("optimizer", [None, optax.adamw(0.1, weight_decay=1e-3)])
def test_batch_statistics_stay(optimizer):
    loss, start = normalised_fit(l2=1e-4)
    fitted = ox.minimize(loss, start, optimizer, batch=X[:, :1], max_steps=300).params
    assert flat(fitted["batch_stats"]).tolist() == [0, 1]
    assert flat(fitted["params"]) == pytest.approx([1, 2], abs=0.01)


@pytest.mark.thorough
def test_batch_statistics_stay_in_a_loop_of_the_users():
    loss, start = normalised_fit()
    assert not flat(jax.grad(loss)(start, X[:, :1])["batch_stats"]).any()
    ones = optax.tree.ones_like(start)
    step, _ = LM.update(ones, LM.init(start), start, value_fn=loss, batch=X[:, :1])
    assert not flat(step["batch_stats"]).any()


@pytest.mark.thorough
def test_the_batch_statistics_of_nnx_stay():
    graph, state = nnx.split(nnx.BatchNorm(1, use_running_average=True, rngs=nnx.Rngs(0)))
    loss = ox.least_squares(lambda state, x: nnx.merge(graph, state)(x) - (2 * x + 1))
    fitted = ox.minimize(loss, state, batch=X[:, :1]).params
    assert flat(fitted) == pytest.approx([1, 0, 2, 1], abs=1e-3)  # Bias, mean, scale, variance.


def test_durations_that_float32_would_destroy_are_refused():
    rng = np.random.default_rng(0)
    start = 1.7e9 + rng.uniform(0, 3e7, 50)
    loss = ox.least_squares(lambda w, row: w * (row[1] - row[0]) - 1)
    with pytest.raises(ValueError, match="subtracts nearly equal numbers in `batch"):
        loss(1.0, (start, start + rng.uniform(5, 100, 50)))
    assert loss(1e-6, (start, start + 1e6)) < 1e-6
    assert loss(1.0, (start, start * (1 + 1e-15))) == 1


def test_labels_in_another_order_are_refused():
    frame = pd.DataFrame({"a": [1.0, 2, 3], "b": [4.0, 6, 5]})
    loss = ox.least_squares(lambda w, row: w * row[0] - row[1])
    with pytest.raises(ValueError, match="same index in another order"):
        loss(1.0, (frame["a"], frame["b"].sort_values()))
    with pytest.raises(ValueError, match="same columns in another order"):
        ox.minimize(loss, 1.0, batch=frame, validation=frame[["b", "a"]])
    with pytest.raises(ValueError, match="same columns in another order"):
        ox.predictive_std(jnp.dot, np.ones(2), (frame, np.ones(3)), frame[["b", "a"]])


def test_error_bars_refuse_integers_that_wrap():
    with pytest.raises(ValueError, match="`inputs` in int32"):
        ox.predictive_std(
            lambda w, t: w * t**2, 1.0, (np.arange(9), np.ones(9)), np.array([60_000])
        )


def test_a_resample_that_ignores_its_key_is_refused():
    rng, loss = np.random.default_rng(0), ox.least_squares(lambda w, x: w - x)
    with pytest.raises(ValueError, match="draws without its key"):
        ox.minimize(loss, 0.0, resample=lambda key: rng.normal(size=8))


def test_columns_by_name_need_a_dict():
    frame = pd.DataFrame({"x": [1.0, 2.0], "y": [2.0, 4.0]})
    loss = ox.least_squares(lambda w, row: w * row["x"] - row["y"])
    with pytest.raises(TypeError, match=r"pass `dict\(frame\)`"):
        loss(1.0, frame)
    assert loss(1.0, dict(frame)) == 2.5
