"""Models from several libraries. Each builder gives `(residual_fn, params, example_shapes)`."""

import equinox as eqx
import jax
import jax.numpy as jnp
from flax import linen, nnx

from optax_ext.flax import MLP
from tests.helpers import random_tree


def _supervised(apply, params, inputs, outputs):
    return lambda p, example: apply(p, example[0]) - example[1], params, [inputs, outputs]


def _linen(model, dtype, inputs, outputs):
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros(inputs, dtype))
    params = random_tree(jax.tree.map(jnp.shape, shapes), dtype, scale=0.3)
    return _supervised(model.apply, params, inputs, outputs)


def linen_mlp(dtype):
    return _linen(MLP([12, 13, 1], dtype=dtype), dtype, (3,), (1,))


def linen_three_outputs(dtype):
    return _linen(MLP([12, 13, 3], dtype=dtype), dtype, (3,), (3,))


def linen_convolution(dtype):
    layers = [linen.Conv(3, (2, 2)), jnp.tanh, jnp.ravel, linen.Dense(5), jnp.tanh, linen.Dense(2)]
    return _linen(linen.Sequential(layers), dtype, (3, 3, 1), (2,))


def linen_attention(dtype):
    return _linen(linen.MultiHeadAttention(num_heads=2, qkv_features=8), dtype, (2, 6), (2, 6))


def nnx_mlp(dtype):
    rngs = nnx.Rngs(0)
    first, second, last = (
        nnx.Linear(*sizes, param_dtype=dtype, rngs=rngs) for sizes in [(3, 12), (12, 13), (13, 2)]
    )
    graph, params = nnx.split(nnx.Sequential(first, jnp.tanh, second, jnp.tanh, last))
    return _supervised(lambda p, x: nnx.merge(graph, p)(x), params, (3,), (2,))


def equinox_mlp(dtype):
    model = eqx.nn.MLP(3, 2, 12, 2, jnp.tanh, dtype=dtype, key=jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_inexact_array)
    return _supervised(lambda p, x: eqx.combine(p, static)(x), params, (3,), (2,))


def _by_hand(apply, dtype, outputs=()):
    shapes = {"first": (3, 12), "hidden": (12, 12), "last": (12,), "bias": (12,)}
    return _supervised(apply, random_tree(shapes, dtype, scale=0.3), (3,), outputs)


def _network(p, x, layer=lambda kernel, h: jnp.tanh(h @ kernel)):
    return layer(p["hidden"], jnp.tanh(x @ p["first"] + p["bias"])) @ p["last"]


def _with_layer(layer):
    return lambda dtype: _by_hand(lambda p, x: _network(p, x, layer), dtype)


def laplacian(dtype):
    shapes = {"first": (2, 24), "hidden": (24, 24), "last": (24,), "bias": (24,)}

    def apply(p, x):
        return jnp.trace(jax.hessian(_network, 1)(p, x))

    return _supervised(apply, random_tree(shapes, dtype, scale=0.2), (2,), ())


def input_gradient(dtype):
    return _by_hand(jax.grad(_network, 1), dtype, outputs=(3,))


def _scanned(kernel, h):
    return jax.lax.scan(lambda h, _: (jnp.tanh(h @ kernel), None), h, length=2)[0]


# The largest leaf of each of these is a dense kernel that must stay factored.
FACTORED = {
    "linen": linen_mlp,
    "linen, three outputs": linen_three_outputs,
    "linen, convolution": linen_convolution,
    "nnx": nnx_mlp,
    "equinox": equinox_mlp,
    "by hand": _with_layer(lambda w, h: jnp.tanh(h @ w)),
    "batch axis": _with_layer(lambda w, h: jnp.tanh(h[None] @ w.T)[0]),
    "under jit": _with_layer(jax.jit(lambda w, h: jnp.tanh(jax.jit(jnp.dot)(w, h)))),
    "under checkpoint": _with_layer(jax.checkpoint(lambda w, h: jnp.tanh(h @ w))),
    "scaled kernel": _with_layer(lambda w, h: jax.nn.softplus(h @ (3 * w / 2))),
    "shared kernel": _with_layer(lambda w, h: jnp.tanh(w @ jnp.tanh(h @ w))),
    "laplacian": laplacian,
    "input gradient": input_gradient,
}

# These use their kernels in ways that must not be mistaken for a sum of outer products.
UNFACTORED = {
    "attention": linen_attention,
    "masked kernel": _with_layer(lambda w, h: jnp.tanh(h @ (w * jnp.tri(12, dtype=w.dtype)))),
    "also elementwise": _with_layer(lambda w, h: jnp.tanh(h @ w + jnp.diag(w))),
    "shuffled axes": _with_layer(
        lambda w, h: jnp.tanh(h @ w.reshape(3, 4, 4, 3).transpose(0, 2, 1, 3).reshape(12, 12))
    ),
    "reshaped and transposed": _with_layer(
        lambda w, h: jnp.tanh(h @ w.reshape(6, 24).T.reshape(12, 12))
    ),
    "scanned": _with_layer(_scanned),
}
