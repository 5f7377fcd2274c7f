"""Flax models. Needs the `flax` extra."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen


class MLP(linen.Module):
    """Dense layers with an activation between them, and none after the last.

    Kernels are drawn from N(0, 1 / fan-in) and biases start at zero.

    Attributes:
        features: The width of each layer, with the number of outputs last.
        activation: The function applied to each hidden layer.
        dtype: The type of the weights and of the computation. Flax keeps float32 weights even
            with `jax_enable_x64`, so pass `jnp.float64` for a high-accuracy fit.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from optax_ext.flax import MLP
        >>> model = MLP([16, 16, 1])
        >>> variables = model.init(jax.random.key(0), jnp.zeros(8))
        >>> model.apply(variables, jnp.ones((5, 8))).shape
        (5, 1)
    """

    features: Sequence[int]
    activation: Callable[[jax.Array], jax.Array] = jnp.tanh
    dtype: Any = jnp.float32

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if min(self.features, default=0) < 1:
            raise ValueError(
                "`features` must list each layer's width, with the number of outputs last, "
                f"such as [16, 16, 1], but it is {self.features}."
            )
        kernel_init = linen.initializers.variance_scaling(1.0, "fan_in", "normal")
        for index, width in enumerate(self.features):
            layer = linen.Dense(
                width, dtype=self.dtype, param_dtype=self.dtype, kernel_init=kernel_init
            )
            x = layer(self.activation(x) if index else x)
        return x
