"""How a user's function gets its data and its context."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from jax.tree_util import Partial

from optax_ext.checks import PyTree
from optax_ext.compiling import as_pytree

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_CONTEXT_NAMES = {"context", "ctx", "c"}


def user_function(caller: Callable[..., Any], name: str, function: Any) -> Partial:
    """`caller(name, function, ...)` as a pytree. `name` stands for the function in errors."""
    if not callable(function):
        raise TypeError(f"{name} must be a function, not {function!r}.")
    if isinstance(function, functools.partial) and not isinstance(function, Partial):
        function = _Wrapper(function)
    return Partial(_named(caller, name), as_pytree(function))


@dataclasses.dataclass(frozen=True)
class _Wrapper:
    """Shows `inspect` the signature of a `functools.partial`, which JAX's `Partial` would hide."""

    __wrapped__: Callable[..., Any]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.__wrapped__(*arguments, **keywords)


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
    elif context is not None and _context_argument(signature, data):
        arguments.append(context)

    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        if data is not None and len(_required(signature)) - len(keywords) < 2:
            advice = "it takes no data. Leave `batch` out, or add an argument for it"
        else:
            missing = "`batch`" if data is None else "`context`"
            advice = f"it did not get all its arguments. Pass {missing}"
        raise TypeError(f"{name} has the signature {signature}, and {advice}.") from error
    return function(*arguments, **keywords)


def check_context_is_taken(calls: Iterable[tuple[Any, PyTree]], context: PyTree) -> None:
    """For pairs of a `user_function` and its data, if an argument may be waiting for it."""
    if not jax.tree.leaves(context):
        return
    signatures = [(_signature(f), data) for f, data in calls if isinstance(f, Partial)]
    has_spare = any(len(each.parameters) > len(_required(each)) for each, _ in signatures)
    if has_spare and not any(_context_argument(*pair) for pair in signatures):
        found = " or ".join(str(signature) for signature, _ in signatures)
        raise TypeError(
            f"There is a `context`, but no argument in {found} takes it. Name one `context`, or "
            "leave it out: an argument with a default value would keep that value."
        )


def check_missing_terms(functions: Mapping[str, Any], batch: PyTree, context: PyTree) -> None:
    """Refuses to guess whether the second argument of a term without an entry wants data."""
    if context is None or batch is None:
        return
    names = {
        key: _context_argument(_signature(function), batch.get(key))
        for key, function in functions.items()
        if isinstance(function, Partial)
    }
    known = _CONTEXT_NAMES | {None} | {name for key, name in names.items() if key in batch}
    for key, name in names.items():
        if name not in known:
            raise ValueError(
                f"`batch` has no entry {key!r}, so that term would get the `context` as its "
                f"argument `{name}`. Add its data. If it has none, give it the entry None, or "
                "name that argument `context`."
            )


def taken_keywords(function: Callable[..., Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in keywords.items() if takes_all or name in parameters}


def _signature(function: Partial) -> inspect.Signature:
    return inspect.signature(function.args[0])


def _context_argument(signature: inspect.Signature, data: PyTree) -> str | None:
    if "context" in signature.parameters:
        return "context"
    required = _required(signature)
    return required[-1] if len(required) == (2 if data is None else 3) else None


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is inspect.Parameter.empty


def _required(signature: inspect.Signature) -> list[str]:
    parameters = signature.parameters.values()
    return [each.name for each in parameters if each.kind in _POSITIONAL and _is_required(each)]
