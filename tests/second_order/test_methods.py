"""What sets single line-search methods apart. What holds for all is in `contract/`."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from bench import tasks


@pytest.mark.slow  # Its paths turn on the last bit, so it must compile as a user's program does.
def test_ssbroyden_fits_sinc_in_float32():
    loss = ox.least_squares(tasks.sinc(0).functions)
    for seed in range(10):
        task = tasks.sinc(seed)
        options = {"batch": task.batch, "target": 1e-4, "max_steps": 5000}
        result = ox.minimize(loss, task.params, ox.ssbroyden(), **options)
        assert result.status is ox.Status.TARGET_REACHED, seed


@pytest.mark.thorough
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
    "got a `batch`": lambda: update(ox.bfgs(), value_fn=lambda w, data: w, batch=np.ones(2)),
    "one real number": lambda: update(ox.lbfgs(), value_fn=lambda w: jnp.ones(2) * w),
    "holds no weights": lambda: ox.scale_by_bfgs().update(1.0, ox.scale_by_bfgs().init(1.0)),
    "`memory_size` must be in": lambda: ox.lbfgs(0),
    'static_args="memory_size"': lambda: ox.minimize(
        jnp.square, 1.0, optax.inject_hyperparams(ox.lbfgs)()
    ),
    "`formula` must be a function": lambda: ox.conjugate_gradient("fletcher_reeves"),
    "`curv_rtol` must be in": lambda: ox.scale_by_wolfe_linesearch(curv_rtol=1.0),
    "`tolerance` must be in": lambda: ox.scale_by_brent_linesearch(-1.0),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_CALLS[message]()
