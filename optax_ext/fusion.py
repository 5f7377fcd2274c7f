"""Regroups a program's small operations, so that XLA makes fewer kernels of them.

Compiling takes about the same time for any kernel. XLA gives each scalar result one, and each
reduction three, so a step's safeguards would cost more than its loss. `fused` lets the methods be
written as their formulas: it runs independent reductions in one pass, and on a CPU it puts each
stretch of operations on a few numbers into one kernel.
"""

import collections
import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

from optax_ext.checks import PyTree
from optax_ext.jaxprs import bind, interpret, jit_body
from optax_ext.sharding import is_on_mesh

_Function = TypeVar("_Function", bound=Callable[..., Any])

ANY_ORDER = "any_order"  # A sum in a scope of this name may be added up term by term.
_FUSED = "fused"  # The scope of what has been through here.

_TINY = 64  # Entries of an array that gains nothing from a kernel of its own.
_SHORT = 4096  # From here on, XLA's own reductions compile as quickly, and run faster.
_LEAST_OPERATIONS = 4  # Fewer are better left to join the kernels that read them.

_PLAIN_TYPES = ("bool", "int32", "float32", "float64")
_SIMPLE = frozenset(
    """abs add add_any and broadcast_in_dim clamp clz concatenate convert_element_type div eq ge gt
    integer_pow iota is_finite le lt max min mul ne neg not or pad reduce_and reduce_max reduce_min
    reduce_or reduce_sum rem reshape rsqrt select_n shift_left sign slice split sqrt square squeeze stack
    stop_gradient sub transpose unstack xor""".split()  # noqa: SIM905
)
_REDUCTIONS: dict[str, tuple[Callable[..., jax.Array], Any]] = {
    "reduce_sum": (jax.lax.add, 0),
    "reduce_max": (jax.lax.max, -np.inf),
    "reduce_min": (jax.lax.min, np.inf),
    "reduce_and": (jax.lax.min, 1),
    "reduce_or": (jax.lax.max, 0),
}
_BODIES = {"while": ("cond_jaxpr", "body_jaxpr"), "cond": ("branches",), "scan": ("jaxpr",)}


class _Kind(enum.IntEnum):
    """The kinds take turns in this order, and in each turn all that is ready runs."""

    OTHER = 0
    REDUCTION = 1
    TINY = 2


@dataclasses.dataclass(eq=False)
class _Slot:
    value: Any = None
    ready: int = 0  # The first turn that can read it.
    last_read: float = 0
    is_constant: bool = True


@dataclasses.dataclass(frozen=True)
class _Operation:
    eqn: core.JaxprEqn
    inputs: list[_Slot]
    outputs: list[_Slot]
    turn: int


def fused(function: _Function) -> _Function:
    """The same function, to rounding. Goes under `jit`."""

    @functools.wraps(function)
    def call(*arguments: PyTree) -> PyTree:
        if is_on_mesh(arguments):  # Devices would gather a joint reduction, not add it up.
            return function(*arguments)
        program, results = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*arguments)
        with jax.named_scope(_FUSED):
            leaves = _evaluate(program, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(results), leaves)

    return cast(_Function, call)


def _evaluate(program: core.ClosedJaxpr, *arguments: Any) -> list[Any]:
    operations: list[_Operation] = []
    last_effect = 0

    def schedule(eqn: core.JaxprEqn, inputs: list[_Slot]) -> list[_Slot]:
        nonlocal last_effect
        is_constant = all(slot.is_constant for slot in inputs) and not eqn.effects
        kind = _Kind.OTHER if is_constant else _kind(eqn)
        turn = max([last_effect if eqn.effects else 0, *(slot.ready for slot in inputs)])
        turn += (kind - turn) % len(_Kind)
        last_effect = turn if eqn.effects else last_effect
        ready = turn + (kind is _Kind.REDUCTION)
        outputs = [_Slot(None, ready, 0, is_constant) for _ in eqn.outvars]
        operations.append(_Operation(eqn, inputs, outputs, turn))
        return outputs

    inputs = [_Slot(argument, is_constant=False) for argument in arguments]
    results = interpret(program, inputs, schedule, _Slot, _unfused_body)
    turns = collections.defaultdict(list)
    for operation in _needed(operations, results):
        turns[operation.turn].append(operation)
    for turn in sorted(turns):
        (_run_each, _reduce_together, _run_as_one_kernel)[turn % len(_Kind)](turns[turn])
    return [slot.value for slot in results]


def _is_in_scope(eqn: core.JaxprEqn, scope: str) -> bool:
    return any(entry.name == scope for entry in eqn.source_info.name_stack.stack)


def _unfused_body(eqn: core.JaxprEqn) -> core.ClosedJaxpr | None:
    body = jit_body(eqn)
    return None if body is None or any(_is_in_scope(x, _FUSED) for x in body.eqns[:1]) else body


def _kind(eqn: core.JaxprEqn) -> _Kind:
    name, types = eqn.primitive.name, [var.aval for var in (*eqn.invars, *eqn.outvars)]
    if name not in _SIMPLE or any(kind.dtype.name not in _PLAIN_TYPES for kind in types):
        return _Kind.OTHER
    if all(kind.size <= _TINY for kind in types):
        return _Kind.TINY
    if name in _REDUCTIONS and types[1].ndim == 0 and types[0].size < _SHORT:
        is_in_any_order = name != "reduce_sum" or _is_in_scope(eqn, ANY_ORDER)
        return _Kind.REDUCTION if is_in_any_order and types[0].dtype != np.int32 else _Kind.OTHER
    return _Kind.OTHER


def _needed(operations: list[_Operation], results: list[_Slot]) -> list[_Operation]:
    """Those that the results or the effects depend on. It also notes when slots are last read."""
    wanted, needed = set(results), []
    for slot in results:
        slot.last_read = np.inf
    for operation in reversed(operations):
        if operation.eqn.effects or wanted.intersection(operation.outputs):
            needed.append(operation)
            wanted.update(operation.inputs)
            for slot in operation.inputs:
                slot.last_read = max(slot.last_read, operation.turn)
    return needed[::-1]


def _run_each(operations: list[_Operation]) -> None:
    def regrouped(body: core.ClosedJaxpr) -> core.ClosedJaxpr:
        return jax.make_jaxpr(functools.partial(_evaluate, body))(*body.in_avals)

    for operation in operations:
        eqn = operation.eqn
        bodies = {name: eqn.params[name] for name in _BODIES.get(eqn.primitive.name, ())}
        operands = [slot.value for slot in operation.inputs]
        _fill(operation.outputs, bind(eqn, operands, **jax.tree.map(regrouped, bodies)))


def _reduce_together(operations: list[_Operation]) -> None:
    """One pass for each length and type. Booleans go as floats, which JAX can differentiate."""
    arrays = [operation.inputs[0].value for operation in operations]
    types = {array.size: array.dtype for array in arrays if array.dtype != bool}
    groups = collections.defaultdict(list)
    for operation, array in zip(operations, arrays, strict=True):
        dtype = types.get(array.size, np.dtype("float32")) if array.dtype == bool else array.dtype
        groups[array.size, dtype].append(operation)
    for (_, dtype), group in groups.items():
        vectors = [operation.inputs[0].value.ravel().astype(dtype) for operation in group]
        rules = [_REDUCTIONS[operation.eqn.primitive.name] for operation in group]
        for operation, result in zip(group, _one_pass(vectors, rules), strict=False):
            _fill(operation.outputs, [result.astype(operation.eqn.outvars[0].aval.dtype)])


def _one_pass(vectors: list[jax.Array], rules: list[tuple[Any, Any]]) -> list[jax.Array]:
    if len(vectors) == 1:  # XLA leaves a reduction as one kernel only if it has company.
        vectors, rules = [vectors[0], -vectors[0]], 2 * rules

    def combine(totals: list[jax.Array], terms: list[jax.Array]) -> list[jax.Array]:
        return [rule(*pair) for (rule, _), *pair in zip(rules, totals, terms, strict=True)]

    starts = [np.array(start, vectors[0].dtype) for _, start in rules]
    return jax.lax.reduce(vectors, starts, combine, dimensions=(0,))


def _run_as_one_kernel(operations: list[_Operation]) -> None:
    made = [slot for operation in operations for slot in operation.outputs]
    read = dict.fromkeys(slot for operation in operations for slot in operation.inputs)
    inputs = [slot for slot in read if isinstance(slot.value, jax.core.Tracer)]
    outputs = [slot for slot in made if slot.last_read > operations[0].turn]
    if len(operations) < _LEAST_OPERATIONS or jax.default_backend() != "cpu":
        return _run_each(operations)

    @jax.jit
    def kernel(values: list[Any]) -> tuple[list[Any], list[Any]]:
        _fill(inputs, values)
        _run_each(operations)
        return [slot.value for slot in outputs], values

    # With JAX 0.10, XLA aborts on such a kernel if it can simplify an argument away. So each
    # argument is hidden behind a barrier, and is also one of the results.
    values = [slot.value for slot in inputs]
    (first, *rest), unchanged = kernel(jax.lax.optimization_barrier(values))
    first = set_xla_metadata(first, xla_cpu_small_call="true", inlineable="false")
    results, _ = jax.lax.optimization_barrier(([first, *rest], unchanged))
    return _fill(inputs + outputs, values + results)


def _fill(slots: Sequence[_Slot], values: Sequence[Any]) -> None:
    for slot, value in zip(slots, values, strict=True):
        slot.value = value
