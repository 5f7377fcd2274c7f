import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.helpers import flat, random_tree, relative_error

# Nearly square, so that the first gradient decides every eigenvector.
SHAPES = {"matrix": (4, 3), "kernel": (2, 2, 5), "long": (9, 3), "vector": (4,), "scalar": ()}
SETTINGS = {"b1": 0.9, "b2": 0.8, "eps": 1e-3, "weight_decay": 0.1, "precondition_frequency": 3}
MAX_SIZE, STEPS = 8, 12


def by_the_paper(w, gradients, rates, b1, b2, eps, weight_decay, precondition_frequency):
    """Algorithms 3 and 4 for one leaf, with AdamW's bias correction and decay."""
    shape, w = w.shape, np.asarray(w, float).reshape(-1, w.shape[-1] if w.ndim else 1)
    rotates = [len(shape) > 1 and side <= MAX_SIZE for side in w.shape]
    q, factors, m, v, count = [np.eye(side) for side in w.shape], [0, 0], 0, 0, 0
    for t, (g, rate) in enumerate(zip(gradients, rates, strict=True), 1):
        g, n = np.asarray(g, float).reshape(w.shape), 0
        if t > 1 or not any(rotates):
            count += 1
            m = b1 * m + (1 - b1) * g
            v = b2 * v + (1 - b2) * (q[0].T @ g @ q[1]) ** 2
            n = (q[0].T @ m @ q[1]) / (1 - b1**count) / (np.sqrt(v / (1 - b2**count)) + eps)
            n = q[0] @ n @ q[1].T
        w = w - rate * (n + weight_decay * w)
        for side in np.flatnonzero(rotates):
            factors[side] = b2 * factors[side] + (1 - b2) * (g.T @ g if side else g @ g.T)
            if t == 1:
                q[side] = np.linalg.svd(factors[side])[0]
            elif t % precondition_frequency == 0:
                q[side] = np.linalg.qr(factors[side] @ q[side])[0]
    return w.reshape(shape)


def trained(optimizer, params, gradients):
    def step(carry, grad):
        updates, state = optimizer.update(grad, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), gradients)[0]


def gradients_for(shapes, dtype=np.float32):
    return random_tree({name: (STEPS, *shape) for name, shape in shapes.items()}, dtype, seed=1)


def test_it_follows_the_paper(dtype):
    params, gradients = random_tree(SHAPES, dtype), gradients_for(SHAPES, dtype)
    optimizer = ox.soap(lambda t: 1 / jnp.asarray(2 + t, dtype), **SETTINGS, max_size=MAX_SIZE)
    end, _ = trained(optimizer, params, gradients)
    for name, start in params.items():
        expected = by_the_paper(start, gradients[name], 1 / (2 + np.arange(STEPS)), **SETTINGS)
        assert relative_error(end[name], expected) < (1e-4 if dtype is np.float32 else 1e-11), name


def test_without_rotation_it_is_adam():
    params, gradients = random_tree(SHAPES), gradients_for(SHAPES)
    ours, _ = trained(ox.soap(0.1, max_size=1), params, gradients)
    assert relative_error(ours, trained(optax.adam(0.1, 0.95, 0.95), params, gradients)[0]) < 1e-5


@pytest.mark.parametrize("size", [0, 1e-25, 1e12])
def test_gradients_of_rank_one_and_of_any_size_give_bounded_steps(size):
    left, right = random_tree([(STEPS, 6, 1), (1, 1, 5)])
    end, state = trained(ox.soap(0.1), jnp.zeros((6, 5)), size * left * right)
    assert np.linalg.norm(end) <= 0.1 * STEPS * 30**0.5
    assert np.isfinite(flat(state)).all()


def test_half_precision_keeps_its_type_and_accelerators_get_full_precision():
    optimizer, params = ox.soap(0.1, weight_decay=0.1), random_tree(SHAPES, jnp.bfloat16)
    state = optimizer.init(params)
    leaves = jax.tree.leaves(state)
    assert len({leaf.unsafe_buffer_pointer() for leaf in leaves}) == len(leaves)
    results = jax.eval_shape(optimizer.update, params, state, params)
    assert jax.tree.map(jax.typeof, results) == jax.tree.map(jax.typeof, (params, state))
    export = jax.export.export(jax.jit(optimizer.update), platforms=["cuda", "tpu"])
    lines = export(params, state, params).mlir_module().splitlines()
    assert {"HIGHEST" in line for line in lines if "stablehlo.dot_general" in line} == {True}


@pytest.mark.parametrize("name", ["weight_decay", "precondition_frequency", "max_size", "b2"])
def test_an_argument_out_of_range_is_named(name):
    with pytest.raises(ValueError, match=f"`{name}`"):
        ox.soap(0.1, **{name: -1})


def test_a_row_without_a_gradient_stays():
    gradients = jnp.asarray(random_tree((STEPS, 1, 3))) * jnp.array([1.0, 2, 0, 3, 4])[:, None]
    end, _ = trained(ox.soap(0.1), jnp.zeros((5, 3)), gradients)
    assert np.array_equal(np.any(end != 0, axis=1), [True, True, False, True, True])
