"""Regrouping a program changes its kernels and nothing else. The plain program is the reference."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optax_ext.fusion import fused
from optax_ext.vectors import all_finite, dot, norm


def safeguarded(x, y):
    slope, length = dot(x, y), norm(x)
    is_sound = all_finite((x, y)) & jnp.any(y > 2) & (jnp.min(x) < slope)

    def halve(carry):
        step, count = carry
        return jnp.where(dot(step * x, x) > 1, step / 2, step - 1) * 0.9, count + 1

    step, count = jax.lax.while_loop(lambda c: c[1] < 3, halve, (1 / length, 0))
    moved = jax.lax.cond(is_sound, lambda: x + step * y, lambda: x / jnp.maximum(length, 1))
    return moved, is_sound, count, slope / length


PLAIN, FUSED = jax.jit(safeguarded), jax.jit(fused(safeguarded))


def assert_close(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert one.dtype == other.dtype
        np.testing.assert_allclose(one, other, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("size", [3, 300, 5000])
@given(seed=st.integers(0, 2**31), bad=st.sampled_from([0.0, np.nan, np.inf]))
def test_the_results_are_the_same(size, seed, bad, dtype):
    x, y = np.random.default_rng(seed).normal(size=(2, size)).astype(dtype)
    y[seed % size] += bad
    assert_close(FUSED(x, y), PLAIN(x, y))


def test_under_vmap_and_derivatives():
    x, y = np.random.default_rng(0).normal(size=(2, 4, 300)).astype("f")
    assert_close(jax.vmap(FUSED)(x, y), jax.vmap(PLAIN)(x, y))
    slopes = (jax.jvp(lambda x, f=f: f(x, y[0])[::3], (x[0],), (x[1],))[1] for f in (FUSED, PLAIN))
    assert_close(*slopes)


def test_what_members_share_stays_shared():
    def counted(count, x):
        return (count + 1) * 2 - 1, (x + 1) * 2 - count

    assert jax.vmap(fused(counted), (None, 0), (None, 0))(3, jnp.ones(2))[0] == 7


def test_many_members_of_a_few_numbers():
    x, y = np.random.default_rng(0).normal(size=(2, 5000, 3)).astype("f")
    assert_close(jax.vmap(FUSED)(x, y), jax.vmap(PLAIN)(x, y))


on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="Others get the plain program.")


@on_cpu
def test_reductions_share_their_passes():
    def count(function):
        return len(re.findall(r"stablehlo\.reduce\b", function.lower(*np.ones((2, 300))).as_text()))

    assert count(FUSED) <= 3 < count(PLAIN)


@on_cpu
def test_scalars_share_a_kernel_whose_arguments_may_be_constant_or_unused():
    def scalars(a, b, c):
        return jnp.where((a > 0) & False, c * 2, b / 3 + 1), b * b + 1

    program = jax.jit(lambda b, c: fused(scalars)(1.0, b, c)).lower(3.0, 4.0)
    assert "xla_cpu_small_call" in program.as_text()
    assert program.compile()(3.0, 4.0) == (2, 10)


def test_effects_keep_their_order():
    seen = []

    def noisy(x):
        jax.debug.callback(lambda _: seen.append("late"), norm(x) / 2 + 1, ordered=True)
        jax.debug.callback(lambda _: seen.append("early"), x, ordered=True)
        return x

    jax.jit(fused(noisy))(np.ones(300))
    jax.effects_barrier()
    assert seen == ["late", "early"]


def test_no_tracer_leaks():
    with jax.checking_leaks():
        assert jax.eval_shape(fused(safeguarded), *np.ones((2, 300)))[0].shape == (300,)
