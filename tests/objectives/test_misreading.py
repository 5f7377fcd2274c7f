"""A loss refuses the data that it would misread, and takes those that only look like them."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import log_expit, log_softmax

import optax_ext as ox

T = np.linspace(0, 1, 40)
Z = np.random.default_rng(0).normal(size=(40, 3))
CLASSES = np.arange(40) % 3
BITS = np.arange(40) % 2
SIGNS = 2 * BITS - 1
INTEGERS = 1500 * np.arange(1, 41)
STAMPS = 1.7e9 + 50 + 1e6 * np.arange(40.0) ** 1.1
ENTROPY = optax.softmax_cross_entropy_with_integer_labels
BINARY = optax.sigmoid_binary_cross_entropy
ENTROPIES = -log_softmax(Z, 1)[np.arange(40), CLASSES]
PADDED = np.where(BITS, CLASSES, -1)


def classify(loss_fn, labels, outputs=slice(None)):
    return ox.supervised(lambda w, z: w * z[outputs], loss_fn)(1.0, (Z, labels))


def fit(function, batch=None, context=None):
    return ox.least_squares(function)(1.0, batch, context)


def plain(function, batch=None, context=None):
    return ox.minimize(function, 1.0, batch=batch, context=context)


def line(w, e):
    return w * e[0] - e[1]


def looped_sine(x):
    return jax.lax.fori_loop(0, 2, lambda _, x: jnp.sin(x), x)


def unpacking_line(w, e):
    t, y = e
    return w * t - y


def encoded(z, y):
    return optax.softmax_cross_entropy(z, jax.nn.one_hot(y, len(z)))


def validated(labels):
    loss = ox.supervised(lambda w, z: w * z, ENTROPY)
    return ox.minimize(loss, 1.0, batch=(Z, CLASSES), validation=(Z, labels))


def update(value_fn, **keywords):
    return ox.lbfgs().update(1.0, None, 1.0, value_fn=value_fn, **keywords)


def encoded_bits(z, y):
    return BINARY(z, jax.nn.one_hot(y, len(z)))


def counted_up(w, step):
    for _ in range(400):
        step += 1
    return w * step


REFUSED = {
    "a square": (
        lambda: fit(lambda w, e: w * e[0] ** 2 - e[1], (INTEGERS, T)),
        r"`batch\[0\]` in int32.*3,600,000,000 wraps around.*astype\(float\)",
    ),
    "a product of columns": (
        lambda: fit(lambda w, e: w * (e[0] * e[1]), jnp.c_[INTEGERS, INTEGERS]),
        "wraps around",
    ),
    "powers": (lambda: fit(lambda w, x: w * x ** jnp.arange(3), INTEGERS), "wraps around"),
    "features": (lambda: fit(lambda w, x: w * jnp.array([x, x * x]), INTEGERS), "wraps around"),
    "bytes": (lambda: fit(lambda w, x: w * (x - 128), np.uint8(CLASSES)), "in uint8"),
    "a square in a plain loss": (
        lambda: plain(lambda w, x: jnp.mean(w * x**2), INTEGERS),
        "wraps around",
    ),
    "whole seconds": (
        lambda: fit(lambda w, t: w * (t - 1.7e9), 1_700_000_000 + np.arange(40)),
        "`batch` runs from 1700000000.*cannot tell",
    ),
    "a phase": (lambda: fit(lambda w, t: w * jnp.sin(t - 1.7e9), STAMPS), "`sin` of `batch`"),
    "a fitted frequency": (lambda: fit(lambda w, t: jnp.cos(w * t / 60), STAMPS), "`cos` of"),
    "a phase behind a matrix product": (
        lambda: fit(lambda w, x: jnp.sin(x @ jnp.stack([w, w])), np.c_[STAMPS, T]),
        "`batch` more finely.*steps of up to 128",
    ),
    "a phase in a loop, times a zero weight": (
        lambda: ox.least_squares(lambda w, t: w * looped_sine(t - 1.7e9))(0.0, STAMPS),
        "more finely",
    ),
    "a phase in the loop of a plain loss": (
        lambda: plain(lambda w, t: jnp.mean((w - looped_sine(t)) ** 2), STAMPS),
        "more finely",
    ),
    "a phase in a loop, under jit": (
        lambda: jax.jit(lambda: fit(lambda w, t: w * looped_sine(t), STAMPS))(),
        "more finely",
    ),
    "seconds of a minute": (lambda: fit(lambda w, t: w * (t % 60), STAMPS), "`rem` of"),
    "a narrow peak": (
        lambda: fit(lambda w, t: jnp.exp(-(((t - 1.7e9) / (100 * w)) ** 2)), STAMPS),
        "`exp` of",
    ),
    "rows": (lambda: fit(line, list(np.c_[T, T])), r"`batch` looks like 40 rows.*np.array"),
    "rows, unpacked": (lambda: fit(unpacking_line, tuple(np.c_[T, T])), "40 rows"),
    "rows of numbers": (lambda: fit(line, list(zip(T, T, strict=True))), "40 rows"),
    "rows of a term": (lambda: fit({"a": line}, {"a": list(np.c_[T, T])}), r"\['a'\]` looks like"),
    "rows in a plain loss": (
        lambda: plain(lambda w, b: jnp.mean(line(w, b) ** 2), list(np.c_[T, T])),
        "40 rows",
    ),
    "a column minus a row": (
        lambda: plain(lambda w, b: jnp.mean(line(w, b) ** 2), (T[:, None], T)),
        r"\(40, 1\) and \(40,\).*`batch\[1\]`.*ravel",
    ),
    "a row minus a column": (lambda: fit(lambda w: w * T - T[:, None]), r"\(40, 1\)"),
    "a column of binary labels": (
        lambda: plain(lambda w, y: BINARY(w * T, y).mean(), BITS[:, None]),
        r"\(40, 1\)",
    ),
    "a column of targets": (lambda: classify(optax.huber_loss, Z[..., None]), r"\(3, 1\)"),
    "sigma": (
        lambda: fit(lambda w, e: line(w, e) / (1 + T), (T, T)),
        "all 40 entries of an array that the loss closes over.*Put that array in the batch",
    ),
    "sigma as context": (lambda: fit(lambda w, t, c: (w - t) / c, T, 1 + T), "of `context`"),
    "weights of examples": (lambda: classify(lambda z, y: T * ENTROPY(z, y), CLASSES), "all 40"),
    "signs": (lambda: classify(ENTROPY, SIGNS, slice(2)), r"`batch\[1\]` runs from -1 to 1"),
    "past the last class": (lambda: classify(ENTROPY, CLASSES + 1), "0 to 2.*from 1 to 3"),
    "bytes past it": (lambda: classify(ENTROPY, np.uint8(CLASSES + 1)), "from 1 to 3"),
    "a column past it": (lambda: classify(ENTROPY, CLASSES[:, None] + 1), "from 1 to 3"),
    "indexed": (lambda: classify(lambda z, y: -jax.nn.log_softmax(z)[y], CLASSES + 1), "1 to 3"),
    "encoded past it": (lambda: classify(encoded, CLASSES + 1), "from 1 to 3"),
    "encoded bits past it": (lambda: classify(encoded_bits, CLASSES + 1), "from 1 to 3"),
    "encoded signs": (lambda: classify(encoded, SIGNS, slice(2)), "from -1 to 1"),
    "in validation": (lambda: validated(CLASSES + 1), r"`validation\[1\]` runs from 1 to 3"),
    "signs in a plain loss": (
        lambda: plain(lambda w: ENTROPY(w * Z[:, :2], SIGNS).mean()),
        "closes over runs from -1 to 1",
    ),
    "picked in a plain loss": (
        lambda: plain(lambda w, y: (w * Z)[jnp.arange(40), y].mean(), CLASSES + 1),
        "from 1 to 3",
    ),
    "in update": (
        lambda: update(lambda w, batch: ENTROPY(w * Z, batch).mean(), batch=CLASSES + 1),
        "`batch` runs from 1 to 3",
    ),
    "groups": (lambda: fit(lambda w, g: (w * Z[0])[g], CLASSES + 1), "from 1 to 3"),
    "float labels": (lambda: classify(ENTROPY, 1.0 * CLASSES), r"(?s)batch\[1\].*astype\(int\)"),
    "one-hot for integers": (lambda: classify(ENTROPY, np.eye(3)[CLASSES]), r"batch\[1\]"),
    "integers for one-hot": (
        lambda: classify(optax.softmax_cross_entropy, CLASSES),
        r"`batch\[1\]` gives it one number.*with_integer_labels",
    ),
    "for the safe one": (
        lambda: classify(optax.safe_softmax_cross_entropy, 1.0 * CLASSES[:, None]),
        "one number",
    ),
    "binary signs": (lambda: classify(BINARY, 1.0 * SIGNS, 0), "from 0 to 1.*from -1 to 1"),
    "binary from one": (lambda: plain(lambda w, y: BINARY(w * T, y).mean(), BITS + 1), "1 to 2"),
    "hinge": (lambda: classify(optax.hinge_loss, BITS, 0), "needs the labels -1 and 1"),
    "a missing term": (
        lambda: fit({"a": lambda w, t, k: w, "b": lambda w, t: w - t}, {"a": T}, 2.0),
        "no entry 'b'.*as its argument `t`",
    ),
    "a default": (lambda: fit(lambda w, t, k=1.0: k * w, T, 2.0), r"no argument in \(w, t, k=1"),
    "a plain default": (lambda: plain(lambda w, k=1.0: k * w, context=2.0), "no argument"),
    "a default in update": (lambda: update(lambda w, k=1.0: k * w, context=2.0), "a `context`"),
    "a model's default": (
        lambda: ox.supervised(lambda w, x, k=1.0: k * w, optax.l2_loss)(1.0, (T, T), 2.0),
        "no argument",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    run, message = REFUSED[name]
    with pytest.raises((TypeError, ValueError), match=message):
        run()


def mean_square(x):
    return np.mean(np.square(x, dtype=float))


GAPS = T[:, None] - T
ACCEPTED = {
    "a column of labels": (lambda: classify(ENTROPY, CLASSES[:, None]), ENTROPIES.mean()),
    "a column of binary labels": (
        lambda: classify(BINARY, BITS[:, None], 0),
        -log_expit(SIGNS * Z[:, 0]).mean(),
    ),
    "one output": (lambda: classify(optax.l2_loss, T, slice(1)), mean_square(Z[:, 0] - T) / 2),
    "one target": (lambda: classify(optax.l2_loss, T[:, None], 0), mean_square(Z[:, 0] - T) / 2),
    "padding": (
        lambda: classify(lambda z, y: jnp.where(y < 0, 0, ENTROPY(z, y)), PADDED),
        np.mean(BITS * ENTROPIES),
    ),
    "padding with a mask": (
        lambda: classify(lambda z, y: y[1] * ENTROPY(z, y[0]), (PADDED, BITS)),
        np.mean(BITS * ENTROPIES),
    ),
    "encoded padding": (lambda: classify(encoded, PADDED), np.mean(BITS * ENTROPIES)),
    "missing binary labels": (
        lambda: classify(lambda z, y: (y >= 0) * BINARY(z, y), SIGNS, 0),
        -np.mean(BITS * log_expit(Z[:, 0])),
    ),
    "signs in a logistic loss": (
        lambda: classify(lambda z, y: -jax.nn.log_sigmoid(y * z), SIGNS, 0),
        -log_expit(SIGNS * Z[:, 0]).mean(),
    ),
    "counting from the end": (
        lambda: fit(lambda w, lag: (w * Z[0])[lag], CLASSES - 1),
        mean_square(Z[0, CLASSES - 1]),
    ),
    "a periodic stencil": (
        lambda: fit(lambda w: (w * T)[np.arange(-1, 40)]),
        mean_square(np.r_[1, T]),
    ),
    "small powers": (
        lambda: fit(lambda w, x: w * x ** jnp.arange(3), INTEGERS // 2),
        mean_square(np.vander(INTEGERS // 2, 3)),
    ),
    "an offset in integers": (
        lambda: fit(lambda w, t: w * (t - 1_700_000_000), 1_700_000_000 + INTEGERS),
        mean_square(INTEGERS),
    ),
    "a hash": (
        lambda: fit(lambda w, x: w * (x * 1_000_003 % 7), INTEGERS),
        mean_square(np.int32(INTEGERS) * 1_000_003 % 7),
    ),
    "five short columns": (lambda: fit(lambda w, e: w * sum(e), [T[-1:]] * 5), 25),
    "all pairs": (lambda: fit(lambda w, t: w * t[:, None] - t, T[None]), mean_square(GAPS)),
    "a centre for each point": (
        lambda: fit(lambda w: (T[:, None] - w * T) @ T),
        mean_square(GAPS @ T),
    ),
    "a square grid": (lambda: fit(lambda w: T[:, None] - w * T - 2 * GAPS), mean_square(GAPS)),
    "as many times as curves": (lambda: fit(lambda w, y: w * T - y, GAPS), mean_square(T - GAPS)),
    "a sum over all points": (
        lambda: fit(lambda w, t: w * jnp.sum(t - T), T),
        mean_square(GAPS.sum(1)),
    ),
    "as many grid points as examples": (
        lambda: fit(lambda w, k: w - jnp.sin(k * T), T),
        mean_square(1 - np.sin(np.outer(T, T))),
    ),
    "integer rewards": (
        lambda: classify(lambda z, y: -(y[1] * jax.nn.log_softmax(z))[y[0]], (CLASSES, BITS)),
        np.mean(BITS * ENTROPIES),
    ),
    "a background class": (
        lambda: classify(encoded_bits, CLASSES, slice(2)),
        -log_expit((2 * np.eye(3)[CLASSES] - 1) * Z)[:, :2].mean(),
    ),
    "a hinge for one class": (
        lambda: classify(lambda z, y: y * optax.hinge_loss(z, y), BITS, 0),
        np.mean(BITS * np.maximum(0, 1 - Z[:, 0])),
    ),
    "a long loop over integers": (lambda: fit(counted_up, BITS), mean_square(BITS + 400)),
    "unused time stamps": (lambda: fit(line, (T, 0 * T, 1.7e9 + T, 2**40 + BITS)), mean_square(T)),
    "an exact fit to large numbers": (
        lambda: 1 + fit(lambda w, e: 1e-9 * line(w, e), (STAMPS, STAMPS)),
        1,
    ),
    "a yearly cycle": (
        lambda: fit(lambda w, t: w + 1e-3 * jnp.sin(t / 5e6), STAMPS),
        mean_square(1 + 1e-3 * np.sin(STAMPS / 5e6)),
    ),
    "a context that nothing waits for": (lambda: fit(line, (T, 0 * T), 2.0), mean_square(T)),
    "the context of a partial": (
        lambda: fit(functools.partial(lambda a, w, context=1.0: a * context * w, 3), context=2.0),
        36,
    ),
    "a term without data": (
        lambda: fit({"a": lambda w, t: w, "b": lambda w, k: k * w}, {"a": T, "b": None}, 2.0),
        5,
    ),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_accepted(name):
    run, expected = ACCEPTED[name]
    assert run() == pytest.approx(expected, rel=1e-5)


def test_a_column_of_labels_keeps_the_digits_of_plain_ones():
    loss = ox.supervised(lambda w, z: z + w, ENTROPY)
    assert loss(2000.0, (Z, CLASSES[:, None])) == loss(2000.0, (Z, CLASSES))


def test_new_labels_are_checked_without_compiling(compilations):
    classify(ENTROPY, CLASSES)
    labels = jax.device_put(CLASSES + 1)
    compilations.clear()
    with pytest.raises(ValueError, match="from 1 to 3"):
        classify(ENTROPY, labels)
    assert not compilations


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_rbg_keys_for_each_example(impl):
    def dropout(w, key):
        return w * jax.random.bernoulli(key, 0.5, (3,)) - 1

    def in_a_loop(w, key):
        return jax.lax.map(lambda step: dropout(w, jax.random.fold_in(key, step)), jnp.arange(2))

    keys = jax.random.split(jax.random.key(0, impl=impl), 40)
    for function in (dropout, in_a_loop):
        with pytest.raises(ValueError, match=r"`rbg` key.*`batch`.*threefry2x32"):
            ox.minimize(ox.least_squares(function), 0.0, batch=keys)
    assert fit(dropout, keys) == pytest.approx(0.5, abs=0.2)


class Distance(eqx.Module):
    centre: jax.Array

    def __call__(self, w):
        return jnp.sum((w - self.centre) ** 2)


def test_each_equinox_module_is_its_own_loss():
    for centre in ([1.0, 2.0], [3.0, 4.0]):
        result = ox.minimize(Distance(jnp.array(centre)), jnp.zeros(2))
        assert result.params == pytest.approx(np.array(centre))
