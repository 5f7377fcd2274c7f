import jax.numpy as jnp
import pytest

from optax_ext.second_order.levenberg_marquardt import Damping, Outcome

REJECTED = Outcome(jnp.bool(False), jnp.float32(-1), jnp.bool(False))
TOO_SHORT = REJECTED._replace(is_too_short=jnp.bool(True))


def accepted(gain_ratio):
    return Outcome(jnp.bool(True), jnp.float32(gain_ratio), jnp.bool(False))


@pytest.mark.parametrize(
    ("outcomes", "values"),
    [
        ([accepted(1)], [1 / 3]),
        ([accepted(0.75)], [0.875]),
        ([accepted(0.25)], [1.125]),
        ([REJECTED] * 3 + [accepted(0.5)], [2, 8, 64, 64]),
        ([REJECTED] * 9, [2, 8, 64, 2**10, 2**15, 2**21, 2**27, 2**30, 2**30]),
        ([TOO_SHORT] * 3, [2**-6, 2**-10, 2**-10]),
        ([TOO_SHORT, REJECTED, TOO_SHORT], [2**-6, 2**-5, 2**-10]),
    ],
)
def test_a_scripted_search_ends_at_its_last_outcome(outcomes, values):
    damping = Damping.starting_at(jnp.float32(1))
    for outcome, value in zip(outcomes, values, strict=True):
        assert damping.is_open
        damping = damping.after(outcome, floor=2.0**-10, ceiling=2.0**30)
        assert damping.value == pytest.approx(value)
    assert not damping.is_open
