"""A model, and what linen and NNX need to train with any method. Needs the `flax` extra."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import linen
from flax.training import train_state
from jax.tree_util import Partial

from optax_ext.checks import PyTree
from optax_ext.link import as_method

_UPDATE_KEYWORDS = ("value", "grad", "value_fn", "batch", "context")


class MLP(linen.Module):
    """Dense layers with an activation between them, and none after the last.

    Kernels are drawn from N(0, 1 / fan-in) and biases start at zero. Products have the highest
    precision, as in an objective, so that an accelerator predicts with the function that it fitted.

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
                width,
                dtype=self.dtype,
                param_dtype=self.dtype,
                precision="highest",
                kernel_init=kernel_init,
            )
            x = layer(self.activation(x) if index else x)
        return x


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, with an `apply_gradients` that passes keywords on to the optimizer.

    Example:
        >>> import jax, jax.numpy as jnp, optax_ext as ox
        >>> from optax_ext.flax import TrainState
        >>> loss = ox.least_squares(lambda params, y: params["mean"] - y)
        >>> state = TrainState.create(apply_fn=None, params={"mean": 0.0}, tx=ox.newton())
        >>> batch = jnp.array([1.0, 3.0])
        >>> value, grads = jax.value_and_grad(loss)(state.params, batch)
        >>> state = state.apply_gradients(grads=grads, value=value, value_fn=loss, batch=batch)
        >>> print(f"{state.params['mean']:.3f}")
        2.000
    """

    def apply_gradients(self, *, grads: PyTree, **keywords: Any) -> Self:
        """Takes one step.

        Args:
            grads: The incoming updates of the optimizer, and its `grad` unless that is given too.
            **keywords: One that names a field replaces it, as in Flax. The others go to the
                optimizer if it takes keywords. `value`, `grad`, `value_fn`, `batch` and `context`
                go there even if they also name a field.
        """
        names = {field.name for field in dataclasses.fields(self)}
        fields = {name: value for name, value in keywords.items() if name in names}
        passed = {k: v for k, v in keywords.items() if k not in names or k in _UPDATE_KEYWORDS}
        optimizer = as_method(self.tx)

        def update(updates: PyTree, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
            return optimizer.update(updates, state, params, **{"grad": updates} | passed)

        # Flax's own method takes the step, so that its handling of FP8 scales stays.
        bound = self.replace(tx=optax.GradientTransformation(optimizer.init, update))
        stepped = super(TrainState, bound).apply_gradients(grads=grads, **fields)
        return stepped.replace(tx=fields.get("tx", self.tx))


def nnx_function(function: Callable[..., Any], model: Any) -> Callable[..., Any]:
    """Turns `function(model, ...)` into a function of the weights of an NNX model.

    The result takes `nnx.state(model, wrt)`, for any filter `wrt`, in place of the model. That is
    what `minimize` trains, and what `nnx.Optimizer` hands to `value_fn`. All other variables, such
    as batch statistics and random streams, keep the values that they have now. Each call works on
    a copy of the model, so that equal weights give an equal loss, as a descent test requires.

    Args:
        function: A residual function, an `apply_fn` or a loss, with the model as first argument.
        model: An `nnx.Module`.
    """
    from flax import nnx  # Not at the top: linen works beside some JAX versions that NNX does not.

    graph, variables = nnx.split(model)
    return Partial(_OnCopy(function, graph), nnx.as_pure(variables))


@dataclasses.dataclass(frozen=True)
class _OnCopy:
    """Compares by value, so that wrapping the same function again compiles nothing."""

    function: Callable[..., Any]
    graph: Any

    def __call__(self, variables: PyTree, params: PyTree, /, *data: Any, **keywords: Any) -> Any:
        from flax import nnx

        model = nnx.merge(self.graph, variables)
        nnx.update(model, params)
        return self.function(model, *data, **keywords)

    @property
    def __signature__(self) -> inspect.Signature:
        """Objectives and `update` read from this whether to pass `batch` and `context`."""
        first = inspect.Parameter("_variables", inspect.Parameter.POSITIONAL_ONLY)
        return inspect.Signature([first, *inspect.signature(self.function).parameters.values()])
