"""A model's outputs under any loss that is convex in them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree, Scalar
from optax_ext.compiling import Traced, traced
from optax_ext.objectives.examples import Term, count_examples, example_type, map_examples
from optax_ext.objectives.objective import Structured, call, checked_l2, user_function
from optax_ext.vectors import flatten, unflatten, working_dtype


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Supervised(Structured):
    """A loss that also knows the model's outputs. Build it with `supervised`."""

    apply_fn: Callable[[PyTree, PyTree, PyTree], PyTree]
    loss_fn: Callable[[PyTree, PyTree], jax.Array]
    l2: Scalar | None

    def traced(self, params: PyTree, batches: Sequence[PyTree], context: PyTree) -> "Supervised":
        examples = [example_type(batch) for batch in batches if _count(batch)]
        apply_fn = traced(self.apply_fn, *((params, x, context) for x, _ in examples))
        calls = [(apply_fn.result_types(params, x, context), y) for x, y in examples]
        return Supervised(apply_fn, _stabilised(traced(self.loss_fn, *calls), calls), self.l2)

    def fit(self, params: PyTree, batch: PyTree, context: PyTree) -> jax.Array:
        return jnp.mean(self.example_losses(params, batch, context))

    def example_losses(self, params: PyTree, batch: PyTree, context: PyTree) -> jax.Array:
        def of_example(example: PyTree) -> jax.Array:
            return self.loss_fn(self.apply_fn(params, example[0], context), example[1])

        return map_examples(of_example, batch, _count(batch))

    def squares_at(self, params: PyTree, batch: PyTree, context: PyTree) -> list[Term]:
        def outputs_of(params: PyTree, inputs: PyTree) -> PyTree:
            return self.apply_fn(params, inputs, context)

        def expansion(example: PyTree) -> PyTree:
            outputs = outputs_of(params, example[0])
            square = _completed_square(
                lambda z: self.loss_fn(unflatten(z, outputs), example[1]), flatten(outputs)
            )
            return example[0], flatten(outputs), *square

        def residuals(params: PyTree, example: PyTree) -> jax.Array:
            inputs, centre, root, offset = example
            return offset + jnp.sum(root * (flatten(outputs_of(params, inputs)) - centre), axis=1)

        count = _count(batch)
        examples = map_examples(expansion, batch, count)
        return [Term(residuals, examples, count, weight=examples[1].shape[1])]


def supervised(
    apply_fn: Callable[..., PyTree], loss_fn: Callable[[PyTree, PyTree], PyTree], l2: Scalar = 0.0
) -> Supervised:
    """The mean of `loss_fn(apply_fn(params, x), y)`, plus `l2` times the sum of squared weights.

    The result is called as `loss(params, (inputs, targets), context=None)` and works with any
    optimizer. Gauss-Newton methods take its curvature to be `JᵀHJ`, with the Jacobian `J` of the
    outputs and the Hessian `H` of `loss_fn`.

    Args:
        apply_fn: `apply_fn(params, x)` gives the outputs for **one** example. A function that has
            one more argument, last, gets `context` there.
        loss_fn: `loss_fn(outputs, y)` is convex in the outputs, like Optax's cross-entropies and
            `optax.huber_loss`. If it gives several numbers, their mean counts.
        l2: The weight of the penalty on all of `params`.

    Example:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> loss = ox.supervised(lambda logit, x: logit, optax.sigmoid_binary_cross_entropy)
        >>> coins = (jnp.zeros(4), jnp.array([1, 1, 1, 0]))
        >>> print(f"{jnp.exp(ox.minimize(loss, 0.0, batch=coins).params):.3f} to 1")
        3.000 to 1

    References:
        Schraudolph, Fast curvature matrix-vector products for second-order gradient descent, 2002.
    """
    return Supervised(
        user_function(_outputs, "`apply_fn`", apply_fn),
        user_function(_mean_loss, "`loss_fn`", loss_fn),
        checked_l2(l2),
    )


def _outputs(
    name: str, apply_fn: Callable[..., PyTree], params: PyTree, inputs: PyTree, context: PyTree
) -> PyTree:
    with jax.default_matmul_precision("highest"):
        outputs = call(name, apply_fn, params, inputs, context)
    return optax.tree.cast(outputs, working_dtype(outputs))


def _mean_loss(_: str, loss_fn: Callable[..., PyTree], outputs: PyTree, y: PyTree) -> jax.Array:
    return jnp.mean(flatten(loss_fn(outputs, y)))


def _stabilised(loss_fn: Traced, calls: Sequence[tuple[PyTree, PyTree]]) -> Traced:
    """The centred cross-entropy, for a loss that computes just what Optax's does."""
    if all(isinstance(x, jax.core.ShapedArray) for call in calls for x in call):
        plain, centred = _cross_entropies(tuple(calls), jax.enable_x64.value)
        return centred if plain is not None and loss_fn.traces == plain.traces else loss_fn
    return loss_fn


@functools.lru_cache
def _cross_entropies(calls: tuple[tuple[Any, Any], ...], _x64: bool) -> tuple[Any, Any]:
    if not all(z.ndim and z.shape[:-1] == y.shape and y.dtype.kind in "iu" for z, y in calls):
        return None, None
    plain, centred = (
        traced(user_function(_mean_loss, "", loss_fn), *calls)
        for loss_fn in (optax.softmax_cross_entropy_with_integer_labels, _centred_cross_entropy)
    )
    return plain, centred


def _centred_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Optax's subtracts two numbers of the logits' size, whose rounding would hide a small loss."""
    centred = logits - jax.lax.stop_gradient(jnp.max(logits, axis=-1, keepdims=True))
    of_label = jnp.take_along_axis(centred, jnp.expand_dims(labels, -1), axis=-1)[..., 0]
    return jnp.log(jnp.sum(jnp.exp(centred), axis=-1)) - of_label


def _count(batch: PyTree) -> int:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        found = f"has {len(batch)} parts" if isinstance(batch, tuple | list) else "is not one"
        raise TypeError(f"`ox.supervised` needs a pair `batch=(inputs, targets)`, but it {found}.")
    return count_examples(batch)


def _completed_square(
    loss: Callable[[jax.Array], jax.Array], centre: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`S` and `r` with `loss(centre + δ) ≈ ‖r + Sδ‖² + constant`, by Cholesky's elimination.

    Softmax and Huber's loss have directions without curvature. Each gets just enough of it to carry
    its slope, and so does one with negative curvature.
    """
    slope, curvature = jax.grad(loss)(centre) / 2, jax.jacrev(jax.grad(loss))(centre) / 2
    info = jnp.finfo(centre.dtype)
    rounding = centre.size * info.eps * jnp.max(jnp.abs(curvature))
    least = rounding + info.eps**2 * jnp.max(jnp.abs(slope)) + info.tiny

    def eliminate(rest: PyTree, is_pivot: jax.Array) -> PyTree:
        curvature, slope = rest
        row = jnp.sum(is_pivot[:, None] * curvature, axis=0)
        pivot = jnp.sum(is_pivot * row)
        root = jnp.sqrt(jnp.maximum(pivot, least))
        # No entry of a convex loss's root is larger, and rounding must not make one so.
        bound = jnp.sqrt(jnp.maximum(jnp.diagonal(curvature), 0)) * (pivot > least)
        row = jnp.where(is_pivot, root, jnp.clip(row / root, -bound, bound))
        offset = jnp.sum(is_pivot * slope) / root
        return (curvature - jnp.outer(row, row), slope - offset * row), (row, offset)

    return jax.lax.scan(eliminate, (curvature, slope), jnp.eye(centre.size, dtype=bool))[1]
