"""64-bit arrays that a function closes over. Its trace holds them only as JAX has narrowed them."""

import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from optax_ext.data import check_narrowing

_MOST_VISITS = 500  # A function may refer to half of a program.
_LONGEST = 32  # Of the lists and dicts that are searched.


def check_closed_over(function: Any, constants: Sequence[Any]) -> None:
    """Refuses an array that was destroyed on its way to become one of the trace's `constants`.

    One that the function first shifts or scales in NumPy is no constant itself, and passes.
    """
    from_numpy = [x for x in constants if not isinstance(x, jax.Array | jax.Ref) and np.ndim(x)]
    if not from_numpy or jax.enable_x64.value:
        return
    for name, array in _arrays(function):
        if alike := [x for x in from_numpy if x.shape == array.shape]:
            try:
                check_narrowing(array, f"`{name}`, which the function closes over,")
            except ValueError:
                narrow = jax.dtypes.canonicalize_dtype(array.dtype)
                with np.errstate(over="ignore"):
                    first, *others = (np.asarray(x).astype(narrow) for x in (array, *alike))
                if any(np.array_equal(first, x, equal_nan=True) for x in others):
                    raise


def _arrays(function: Any) -> Iterator[tuple[str, np.ndarray]]:
    found = [("function", function)]
    seen: set[int] = set()
    for name, value in found:
        if id(value) not in seen and len(seen) < _MOST_VISITS:
            seen.add(id(value))
            if not isinstance(value, np.ndarray):
                found.extend(_parts(name, value))
            elif value.dtype in (np.float64, np.int64, np.uint64):
                yield name, value


def _parts(name: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, functools.partial):
        arguments = [(f"args[{place}]", x) for place, x in enumerate(value.args)]
        return [(name, value.func), *arguments, *value.keywords.items()]
    if isinstance(value, types.MethodType):
        return [(name, value.__func__), ("self", value.__self__)]
    if isinstance(value, types.FunctionType):
        return _variables(value)
    if isinstance(value, tuple | list | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"{name}[{key!r}]", x) for key, x in items] if len(value) <= _LONGEST else []
    if isinstance(value, type | types.ModuleType):
        return []
    return [(f"{name}.{key}", x) for key, x in getattr(value, "__dict__", {}).items()]


def _variables(function: types.FunctionType) -> list[tuple[str, Any]]:
    code, known = function.__code__, function.__globals__
    inner = [x for x in code.co_consts if isinstance(x, types.CodeType)]
    found = [(name, known[name]) for x in (code, *inner) for name in x.co_names if name in known]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():  # A variable that has no value yet.
            found.append((name, cell.cell_contents))
    names = reversed(code.co_varnames[: code.co_argcount])
    return [*found, *zip(names, reversed(function.__defaults__ or ()), strict=False)]
