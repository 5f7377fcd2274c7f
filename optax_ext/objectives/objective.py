"""What every loss offers to the methods, and how a user's function gets its data."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from optax_ext.checks import PyTree, Scalar, check_non_negative
from optax_ext.compiling import as_pytree, compiled, result_types, traced
from optax_ext.objectives.examples import Term
from optax_ext.sharding import tracing_for, with_automatic_axes
from optax_ext.vectors import working_dtype

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Objective:
    """A subclass is a registered dataclass, and implements `traced` and `fit`."""

    def __call__(self, params: PyTree, batch: PyTree = None, context: PyTree = None) -> jax.Array:
        with tracing_for((self, params, batch, context)):
            loss = self.traced(params, [batch], context)
        return _value(loss, params, batch, context)

    def traced(self, params: PyTree, batches: Sequence[PyTree], context: PyTree) -> Self:
        """The same loss for these shapes, with the user's functions as they are now."""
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


@compiled
@with_automatic_axes
def _value(loss: Objective, params: PyTree, batch: PyTree, context: PyTree) -> jax.Array:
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

    function: Callable[[PyTree, PyTree, PyTree], jax.Array]

    def traced(self, params: PyTree, batches: Sequence[PyTree], context: PyTree) -> "PlainLoss":
        return PlainLoss(traced(self.function, *((params, batch, context) for batch in batches)))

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

    def __call__(self, params: PyTree) -> jax.Array:
        return _value(self.objective, self.with_frozen(params), self.batch, self.context)

    def value_type(self, params: PyTree) -> Any:
        kind = result_types(BoundLoss.__call__, self, params)
        return jax.core.ShapedArray((), kind.dtype)


def bind(value_fn: Any, params: PyTree, keywords: Mapping[str, Any]) -> BoundLoss:
    """`value_fn` as it is now, with those keywords of `update` that it takes."""
    if isinstance(value_fn, BoundLoss):
        return value_fn
    if isinstance(value_fn, Objective):
        loss, batch, context = value_fn, keywords.get("batch"), keywords.get("context")
    else:
        taken = taken_keywords(value_fn, keywords)
        if keywords.get("batch") is not None and "batch" not in taken:
            raise TypeError(
                f"`update` got a `batch`, but `value_fn{inspect.signature(value_fn)}` takes none. "
                "Name its data argument `batch`, or pass the data under the name that it has."
            )
        switches = {name: value for name, value in taken.items() if isinstance(value, bool | str)}
        loss = PlainLoss(lambda params, arrays, _: value_fn(params, **arrays, **switches))
        batch, context = {name: taken[name] for name in taken.keys() - switches.keys()}, None
    with tracing_for((params, batch, context)):
        return BoundLoss(loss.traced(params, [batch], context), batch, context)


def taken_keywords(function: Callable[..., Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in keywords.items() if takes_all or name in parameters}


def user_function(caller: Callable[..., Any], name: str, function: Any) -> Partial:
    """`caller(name, function, ...)` as a pytree. `name` stands for the function in errors."""
    if not callable(function):
        raise TypeError(f"{name} must be a function, not {function!r}.")
    return Partial(_named(caller, name), as_pytree(function))


@functools.cache  # Equal objectives are then equal arguments of a user's `jit`.
def _named(caller: Callable[..., Any], name: str) -> Callable[..., Any]:
    return functools.partial(caller, name)


def call(
    name: str, function: Callable[..., Any], params: PyTree, data: PyTree, context: PyTree
) -> Any:
    """Calls `function(params[, data][, context])`."""
    signature = inspect.signature(function)
    arguments = [params] if data is None else [params, data]
    keywords = {}
    if "context" in signature.parameters:
        if context is not None or _is_required(signature.parameters["context"]):
            keywords["context"] = context
    elif context is not None and _count_required(signature) == len(arguments) + 1:
        arguments.append(context)

    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        if data is not None and _count_required(signature) - len(keywords) < 2:
            advice = "it takes no data. Leave `batch` out, or add an argument for it"
        else:
            missing = "`batch`" if data is None else "`context`"
            advice = f"it did not get all its arguments. Pass {missing}"
        raise TypeError(f"{name} has the signature {signature}, and {advice}.") from error
    return function(*arguments, **keywords)


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is inspect.Parameter.empty


def _count_required(signature: inspect.Signature) -> int:
    return sum(
        parameter.kind in _POSITIONAL and _is_required(parameter)
        for parameter in signature.parameters.values()
    )
