import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ext as ox
from optax_ext.curvature.sketch import sketched
from tests.helpers import random_tree, relative_error

LINEAR = ox.least_squares(lambda w, example: example[0] @ w - example[1])


def test_a_sketch_has_the_normal_matrix_on_average():
    x, y = random_tree([(103, 2, 3), (103, 2)])  # Two residuals each, and a last bucket to fill.
    (term,) = LINEAR.bind((x + 1, y)).values()

    def normal_matrix(key):
        sketch = sketched(term, 2, 10, key)
        rows = jax.jacobian(lambda w: sketch.scale(1, "f") * sketch.residuals(w)[:, 0])(jnp.ones(3))
        return rows.T @ rows

    mean = jax.jit(jax.vmap(normal_matrix))(jax.random.split(jax.random.key(0), 5000)).mean(axis=0)
    rows = np.reshape(x + 1, (-1, 3))
    assert relative_error(mean, rows.T @ rows / len(rows)) < 0.015


def test_sketched_lm_reaches_the_exact_solution_of_noisy_data(dtype):
    x, y = random_tree([(2000, 20), (2000,)], dtype)
    x *= np.logspace(0, -2, 20, dtype=dtype)
    result = ox.minimize(LINEAR, np.zeros(20), ox.levenberg_marquardt(sketch=40), batch=(x, y))
    assert result.status is ox.Status.CONVERGED
    assert relative_error(result.params, np.linalg.lstsq(x, y)[0]) < np.finfo(dtype).eps ** 0.5
    assert np.all(np.diff(result.history.value) <= 4 * np.finfo(dtype).eps)


def test_a_sketch_needs_rows():
    with pytest.raises(ValueError, match="sketch"):
        ox.levenberg_marquardt(sketch=0)
