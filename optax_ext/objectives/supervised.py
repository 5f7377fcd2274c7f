"""A model's outputs under any loss that is convex in them."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from optax_ext.checks import PyTree, Scalar
from optax_ext.objectives.calling import call, checked_function, count_examples
from optax_ext.objectives.examples import map_examples
from optax_ext.objectives.structured import Structured, checked_l2
from optax_ext.objectives.term import Term
from optax_ext.vectors import flatten, unflatten, working_dtype


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Supervised(Structured):
    """A loss that also knows the model's outputs. Build it with `supervised`."""

    apply_fn: Partial
    loss_fn: Partial
    l2: Scalar | None

    def fit(self, params: PyTree, batch: PyTree, context: PyTree) -> jax.Array:
        return jnp.mean(self.example_losses(params, batch, context))

    def example_losses(self, params: PyTree, batch: PyTree, context: PyTree) -> jax.Array:
        def of_example(example: PyTree) -> jax.Array:
            return self._loss(self._outputs(context, params, example[0]), example[1])

        return map_examples(of_example, batch, _count(batch))

    def squares_at(self, params: PyTree, batch: PyTree, context: PyTree) -> list[Term]:
        outputs_of = functools.partial(self._outputs, context)

        def expansion(example: PyTree) -> PyTree:
            outputs = outputs_of(params, example[0])
            square = _completed_square(
                lambda z: self._loss(unflatten(z, outputs), example[1]), flatten(outputs)
            )
            return example[0], flatten(outputs), *square

        def residuals(params: PyTree, example: PyTree) -> jax.Array:
            inputs, centre, root, offset = example
            return offset + jnp.sum(root * (flatten(outputs_of(params, inputs)) - centre), axis=1)

        count = _count(batch)
        examples = map_examples(expansion, batch, count)
        return [Term(residuals, examples, count, weight=examples[1].shape[1])]

    # Compiled so that the user's Python runs once, however many derivatives are taken of it.
    @jax.jit
    def _outputs(self, context: PyTree, params: PyTree, inputs: PyTree) -> PyTree:
        with jax.default_matmul_precision("highest"):
            outputs = call(self.apply_fn, "`apply_fn`", params, inputs, context)
        return optax.tree.cast(outputs, working_dtype(outputs))

    @jax.jit
    def _loss(self, outputs: PyTree, target: PyTree) -> jax.Array:
        return jnp.mean(flatten(self.loss_fn(outputs, target)))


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
    if loss_fn is optax.softmax_cross_entropy_with_integer_labels:
        loss_fn = _centred_cross_entropy
    functions = checked_function("apply_fn", apply_fn), checked_function("loss_fn", loss_fn)
    return Supervised(*functions, checked_l2(l2))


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
