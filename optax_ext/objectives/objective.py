"""What every loss offers to the methods, and how it is paired with its data."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from optax_ext.batch_statistics import map_statistics
from optax_ext.box import Box
from optax_ext.checks import PyTree, Scalar, check_non_negative
from optax_ext.compiling import compiled, result_types
from optax_ext.data import check_narrowing, checked_data, without_tables
from optax_ext.objectives.calling import (
    call,
    check_context_is_taken,
    taken_keywords,
    user_function,
)
from optax_ext.objectives.coarseness import check_coarseness
from optax_ext.objectives.dataflow import Call
from optax_ext.objectives.differences import check_differences
from optax_ext.objectives.examples import Term
from optax_ext.objectives.integers import check_integers
from optax_ext.objectives.labels import check_labels
from optax_ext.objectives.noise import Noise
from optax_ext.objectives.phases import check_phases
from optax_ext.objectives.powers import traced_with_flat_roots
from optax_ext.objectives.shapes import blaming_rows, check_shapes
from optax_ext.sharding import tracing_for, with_automatic_axes
from optax_ext.vectors import working_dtype


class Objective:
    """A subclass is a registered dataclass, and implements `traced`, `calls` and `fit`."""

    def __call__(self, params: PyTree, batch: PyTree = None, context: PyTree = None) -> jax.Array:
        params = without_tables(params, "params")
        return self.bound(params, batch, context)(params)

    def bound(self, params: PyTree, batch: PyTree, context: PyTree) -> "BoundLoss":
        """With the data as a user gives them."""
        batch = checked_data(batch, "batch", narrowing=False)
        context = checked_data(context, "context")
        with tracing_for((self, params, batch, context)):
            return BoundLoss(self.checked(params, {"batch": batch}, context), batch, context)

    def checked(
        self, params: PyTree, batches: Mapping[str, PyTree], context: PyTree, *types: PyTree
    ) -> Self:
        """`traced` for the named batches and further `types`, unless it would misread a batch."""
        with blaming_rows(batches):
            loss = self.traced(params, [*batches.values(), *types], context)
        for name, batch in batches.items():
            for each in loss.calls(params, batch, context, name):
                check_shapes(each)
                for leaf, label in each.used_numpy_data():
                    check_narrowing(leaf, label)
                check_labels(each)
                check_integers(each)
                check_differences(each)
                check_phases(each)
                check_coarseness(each)
        return loss

    def traced(self, params: PyTree, batches: Sequence[PyTree], context: PyTree) -> Self:
        """The same loss for these shapes, with the user's functions as they are now."""
        raise NotImplementedError

    def calls(self, params: PyTree, batch: PyTree, context: PyTree, name: str) -> list[Call]:
        """What a traced loss does with its data. `name` stands for the batch in errors."""
        raise NotImplementedError

    def fit(self, params: PyTree, batch: PyTree, context: PyTree) -> jax.Array:
        """The loss without its penalty."""
        raise NotImplementedError

    def penalty_weight(self) -> Scalar | None:
        """The factor of `w·w`. None rather than zero, so that no code is compiled for it."""
        return None


class Structured(Objective):
    """An objective whose curvature Gauss-Newton methods can read."""

    l2: Scalar | None

    def penalty_weight(self) -> Scalar | None:
        return self.l2

    def squares_at(self, params: PyTree, batch: PyTree, context: PyTree) -> list[Term]:
        """Sums of squares that have the gradient and the curvature of `fit` at `params`."""
        raise NotImplementedError

    def expansion(self, is_bold: bool) -> "Expansion | None":
        """None if `squares_at` adds up to the loss itself. A bold one needs a descent test."""
        return None

    def noises(self, params: PyTree, batch: PyTree, context: PyTree) -> list[Noise]:
        """For each of the sums of squares that `without_robust` has."""
        raise NotImplementedError

    def without_robust(self) -> Self:
        return self


class Expansion(Protocol):
    """An objective whose squares match only its slope and its curvature."""

    def squares_at(self, params: PyTree, batch: PyTree, context: PyTree) -> list[Term]: ...

    def example_losses(self, params: PyTree, batch: PyTree, context: PyTree) -> jax.Array:
        """Their mean is `fit`."""


@compiled
@with_automatic_axes
def _value(loss: Objective, params: PyTree, batch: PyTree, context: PyTree) -> jax.Array:
    params = map_statistics(jax.lax.stop_gradient, params)
    value, l2 = loss.fit(params, batch, context), loss.penalty_weight()
    return value if l2 is None else value + penalty(l2, params)


def penalty(l2: Scalar, params: PyTree) -> jax.Array:
    dtype = working_dtype(params)
    squares = (jnp.sum(jnp.square(leaf.astype(dtype))) for leaf in jax.tree.leaves(params))
    return jnp.asarray(l2, dtype) * sum(squares)


def checked_l2(l2: Scalar) -> Scalar | None:
    check_non_negative("l2", l2)
    return None if isinstance(l2, int | float) and l2 == 0 else l2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PlainLoss(Objective):
    """Any scalar function."""

    function: Any  # Of the weights, the batch and the context.

    def traced(self, params: PyTree, batches: Sequence[PyTree], context: PyTree) -> "PlainLoss":
        check_context_is_taken([(self.function, batches[0])], context)
        return PlainLoss(
            traced_with_flat_roots(self.function, *((params, batch, context) for batch in batches))
        )

    def calls(self, params: PyTree, batch: PyTree, context: PyTree, name: str) -> list[Call]:
        return [Call(self.function, name, params, batch, context, per_example=False)]

    def fit(self, params: PyTree, batch: PyTree, context: PyTree) -> jax.Array:
        value = self.function(params, batch, context)
        if not isinstance(value, jax.Array) or value.shape != () or jnp.iscomplexobj(value):
            raise TypeError(
                "The loss must return one real number, but it returns "
                f"{jax.tree.map(jax.typeof, value)}. Take the mean, or pass a function that gives "
                "residuals to `ox.least_squares`."
            )
        return value


def as_objective(loss: Callable[..., jax.Array]) -> Objective:
    if not callable(loss):
        raise TypeError(f"The loss must be a function of the weights, but it is {loss!r}.")
    return loss if isinstance(loss, Objective) else PlainLoss(user_function(call, "The loss", loss))


def _as_given(params: PyTree) -> PyTree:
    return params


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class BoundLoss:
    """A traced objective with its data: a function of the weights alone."""

    objective: Any
    batch: PyTree
    context: PyTree
    with_frozen: Partial = Partial(_as_given)  # From the optimizer's weights to the objective's.
    box: Box | None = None  # Weights outside it count as the nearest ones inside.

    def __call__(self, params: PyTree) -> jax.Array:
        params = params if self.box is None else self.box.clipped(params)
        return _value(self.objective, self.with_frozen(params), self.batch, self.context)

    def value_type(self, params: PyTree) -> Any:
        kind = result_types(BoundLoss.__call__, self, params)
        return jax.core.ShapedArray((), kind.dtype)


def bind(value_fn: Any, params: PyTree, keywords: Mapping[str, Any]) -> BoundLoss:
    """`value_fn` as it is now, with those keywords of `update` that it takes."""
    if isinstance(value_fn, BoundLoss):
        return value_fn
    if isinstance(value_fn, Objective):
        return value_fn.bound(params, keywords.get("batch"), keywords.get("context"))
    taken, signature = taken_keywords(value_fn, keywords), inspect.signature(value_fn)
    # Without an argument to spare, the function cannot be waiting for the context.
    has_spare = len(signature.parameters.keys() - taken.keys()) > 1
    for name in ["batch", "context"] if has_spare else ["batch"]:
        if keywords.get(name) is not None and name not in taken:
            raise TypeError(
                f"`update` got a `{name}`, but `value_fn{signature}` takes none. "
                f"Name its data argument `{name}`, or pass the data under the name that it has."
            )
    switches = {name: value for name, value in taken.items() if isinstance(value, bool | str)}
    arrays = {name: x for name, x in taken.items() if name not in switches}
    # The batch goes apart from the rest, so that errors call it by its name.
    key = "batch" if "batch" in arrays else None

    def function(params: PyTree, batch: PyTree, others: dict[str, PyTree]) -> jax.Array:
        return value_fn(params, **({key: batch} if key else {}), **others, **switches)

    batch = arrays.pop("batch", None)
    others = {name: checked_data(x, name) for name, x in arrays.items()}
    return PlainLoss(function).bound(params, batch, others)
