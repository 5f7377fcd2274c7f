"""Regroups a program's small operations, so that XLA makes fewer kernels of them.

Compiling takes about the same time for any kernel. XLA gives each scalar result one, and each
reduction three, so a step's safeguards would cost more than its loss. `fused` lets the methods be
written as their formulas: on a CPU it runs independent reductions in one pass, and puts each
stretch of operations on a few numbers into one kernel.
"""

import collections
import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from optax_ext.checks import PyTree
from optax_ext.jaxprs import bind, interpret, jit_body
from optax_ext.sharding import is_on_mesh

ANY_ORDER = "any_order"  # A sum in a scope of this name may be added up term by term.
_FUSED = "fused"  # The scope of what has been through here.

_TINY = 12  # Entries of an array that gains nothing from a kernel of its own.
_SHORT = 4096  # From here on, XLA's own reductions compile as quickly, and run faster.
_LEAST_OPERATIONS = 3  # Fewer are better left to join the kernels that read them.
_MOST_OPERATIONS = 500  # More are repeats for each leaf or term, which XLA compiles once if apart.

_BODIES = {"while": ("cond_jaxpr", "body_jaxpr"), "cond": ("branches",), "scan": ("jaxpr",)}
_PLAIN_TYPES = ("bool", "int32", "float32", "float64")
_SIMPLE = frozenset(
    """
    abs add add_any and broadcast_in_dim clamp clz concatenate convert_element_type div eq ge gt
    integer_pow iota is_finite le lt max min mul ne neg not or pad pow reduce_and reduce_max
    reduce_min reduce_or reduce_sum rem reshape rsqrt select_n shift_left sign slice split sqrt
    square squeeze stack stop_gradient sub transpose unstack xor
    """.split()
)


class _Reduction(NamedTuple):
    combine: Callable[..., jax.Array]
    start: float
    plain: Callable[..., jax.Array]
    mirrored: str  # Gives minus its result for minus its terms.


_MAXIMUM = _Reduction(jax.lax.max, -np.inf, jnp.max, "reduce_min")
_MINIMUM = _Reduction(jax.lax.min, np.inf, jnp.min, "reduce_max")
_REDUCTIONS = {
    "reduce_sum": _Reduction(jax.lax.add, 0, jnp.sum, "reduce_sum"),
    **dict.fromkeys(["reduce_max", "reduce_or"], _MAXIMUM),
    **dict.fromkeys(["reduce_min", "reduce_and"], _MINIMUM),
}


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
    name: str
    apply: Callable[[list[Any]], list[Any]]
    inputs: list[_Slot]
    outputs: list[_Slot]
    turn: int
    has_effects: bool = False


def fused[Function: Callable[..., Any]](function: Function) -> Function:
    """The same function, to rounding. Goes under `jit`."""

    @functools.wraps(function)
    def call(*arguments: PyTree) -> PyTree:
        if is_on_mesh(arguments):  # Devices would gather a joint reduction, not add it up.
            return function(*arguments)
        leaves, structure = jax.tree.flatten(arguments)
        # JAX would keep the structure of the arguments, and so the traces in it, in its caches.
        program, results = jax.make_jaxpr(
            lambda leaves: function(*jax.tree.unflatten(structure, leaves)), return_shape=True
        )(leaves)
        with jax.named_scope(_FUSED):
            leaves = _evaluate(program, *leaves)
        return jax.tree.unflatten(jax.tree.structure(results), leaves)

    return cast(Function, call)


def stored(arrays: PyTree) -> PyTree:
    """The same arrays, written to memory, where no kernel on a CPU can look into their making.

    XLA fuses across an optimization barrier, but not across a branch.
    """

    def through_branch(arrays: PyTree) -> PyTree:
        always = jax.lax.optimization_barrier(jnp.ones((), bool))
        return jax.lax.cond(always, lambda x: x, lambda x: jax.tree.map(jnp.zeros_like, x), arrays)

    return jax.lax.platform_dependent(arrays, cpu=through_branch, default=lambda x: x)


def _evaluate(program: core.ClosedJaxpr, *arguments: Any) -> list[Any]:
    operations: list[_Operation] = []
    last_effect = 0

    def schedule(eqn: core.JaxprEqn, inputs: list[_Slot]) -> list[_Slot]:
        nonlocal last_effect
        is_constant = all(slot.is_constant for slot in inputs) and not eqn.effects
        name, kind = eqn.primitive.name, _Kind.OTHER if is_constant else _kind(eqn)
        turn = max([last_effect if eqn.effects else 0, *(slot.ready for slot in inputs)])
        turn += (kind - turn) % len(_Kind)
        last_effect = turn if eqn.effects else last_effect
        apply = functools.partial(_apply, eqn)
        if kind is _Kind.REDUCTION:
            totals = [_Slot(is_constant=False), _Slot(is_constant=False)]
            operations.append(_Operation(name, apply, inputs, totals, turn))
            inputs, turn, apply = totals, turn + 1, functools.partial(_reduced, eqn)
        outputs = [_Slot(None, turn, 0, is_constant) for _ in eqn.outvars]
        operations.append(_Operation(name, apply, inputs, outputs, turn, bool(eqn.effects)))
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


def _kind(eqn: Any) -> _Kind:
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
        if operation.has_effects or wanted.intersection(operation.outputs):
            needed.append(operation)
            wanted.update(operation.inputs)
            for slot in operation.inputs:
                slot.last_read = max(slot.last_read, operation.turn)
    return needed[::-1]


def _apply(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    def regrouped(body: core.ClosedJaxpr) -> core.ClosedJaxpr:
        return jax.make_jaxpr(functools.partial(_evaluate, body))(*body.in_avals)

    bodies = {name: eqn.params[name] for name in _BODIES.get(eqn.primitive.name, ())}
    return bind(eqn, operands, **jax.tree.map(regrouped, bodies))


def _run_each(operations: list[_Operation]) -> None:
    for operation in operations:
        _fill(operation.outputs, operation.apply([slot.value for slot in operation.inputs]))


def _reduce_together(operations: list[_Operation]) -> None:
    """One pass for each length and type. Booleans join the floats."""
    arrays = [operation.inputs[0].value for operation in operations]
    types = {array.size: array.dtype for array in arrays if array.dtype != bool}
    groups = collections.defaultdict(list)
    for operation, array in zip(operations, arrays, strict=True):
        dtype = types.get(array.size, np.dtype("float32")) if array.dtype == bool else array.dtype
        groups[array.size, dtype].append(operation)
    for (_, dtype), group in groups.items():
        vectors = [operation.inputs[0].value.ravel().astype(dtype) for operation in group]
        names = tuple(operation.name for operation in group)
        if len(group) == 1:  # XLA leaves a reduction as one kernel only if it has company.
            mirrored = _REDUCTIONS[names[0]].mirrored
            _fill(group[0].outputs, _one_pass((*names, mirrored), [vectors[0], -vectors[0]]))
        else:
            for operation, total in zip(group, _one_pass(names, vectors), strict=True):
                _fill(operation.outputs, [total, None])


def _reduced(eqn: Any, totals: list[Any]) -> list[jax.Array]:
    """The result of a reduction. Its mirror image is read only so that XLA keeps it."""
    total, mirrored = totals
    total = total if mirrored is None else jax.lax.max(total, -mirrored)
    return [total.astype(eqn.outvars[0].aval.dtype)]


def _one_pass(names: tuple[str, ...], vectors: list[jax.Array]) -> list[jax.Array]:
    def one_by_one(*vectors: jax.Array) -> list[jax.Array]:
        return [_REDUCTIONS[name].plain(x) for name, x in zip(names, vectors, strict=True)]

    return kernel(one_by_one, functools.partial(_joint_reduction, names), vectors)


def _joint_reduction(names: tuple[str, ...], body: Any, *vectors: Any) -> list[jax.Array]:
    rules, starts, *_ = zip(*(_REDUCTIONS[name] for name in names), strict=True)

    def combine(totals: list[jax.Array], terms: list[jax.Array]) -> list[jax.Array]:
        return [rule(*pair) for rule, *pair in zip(rules, totals, terms, strict=True)]

    return jax.lax.reduce(list(vectors), list(np.array(starts, vectors[0].dtype)), combine, (0,))


def _run_as_one_kernel(operations: list[_Operation]) -> None:
    if not _LEAST_OPERATIONS <= len(operations) <= _MOST_OPERATIONS:
        return _run_each(operations)
    made = [slot for operation in operations for slot in operation.outputs]
    read = dict.fromkeys(slot for operation in operations for slot in operation.inputs)
    inputs = [slot for slot in read if isinstance(slot.value, jax.core.Tracer)]
    outputs = [slot for slot in made if slot.last_read > operations[0].turn]

    values = [slot.value for slot in inputs]

    def run(*arguments: Any) -> list[Any]:
        _fill(inputs, arguments)
        _run_each(operations)
        results = [slot.value for slot in outputs]
        _fill(inputs + made, values + [None] * len(made))  # No tracer may outlive its trace.
        return results

    return _fill(outputs, kernel(run, _small_call, values))


def _small_call(body: core.ClosedJaxpr, *values: Any) -> list[jax.Array]:
    # With JAX 0.10, XLA aborts on such a call if it can simplify an argument away. So each
    # argument is hidden behind a barrier, and is also one of the results.
    call = jax.jit(lambda values: (_plain(*values, body=body), values))
    (first, *rest), unchanged = call(jax.lax.optimization_barrier(values))
    first = set_xla_metadata(first, xla_cpu_small_call="true", inlineable="false")
    return jax.lax.optimization_barrier(([first, *rest], unchanged))[0]


def _fill(slots: Sequence[_Slot], values: Sequence[Any]) -> None:
    for slot, value in zip(slots, values, strict=True):
        slot.value = value


def kernel(plain: Callable[..., Any], on_cpu: Callable[..., Any], values: list[Any]) -> list[Any]:
    """`plain(*values)`, which a CPU computes as `on_cpu(traced_plain, *values)`.

    Under `vmap` or a derivative it stays plain, as its arrays are then no longer small.
    """
    return list(_kernel_p.bind(*values, body=jax.make_jaxpr(plain)(*values), on_cpu=on_cpu))


def _plain(*values: Any, body: core.ClosedJaxpr, on_cpu: Any = None) -> list[Any]:
    return jax.core.eval_jaxpr(body.jaxpr, body.consts, *values)


def _batched(values: Any, axes: Any, *, body: core.ClosedJaxpr, on_cpu: Any) -> tuple[Any, Any]:
    """One operation at a time, so that what the members share, such as a counter, stays shared."""

    def apply(eqn: core.JaxprEqn, operands: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        arrays, axes = [x for x, _ in operands], tuple(axis for _, axis in operands)
        if all(axis is None for axis in axes):
            return [(x, None) for x in bind(eqn, arrays)]
        return [(x, 0) for x in jax.vmap(lambda *x: bind(eqn, x), axes)(*arrays)]

    inputs = list(zip(values, axes, strict=True))
    results = interpret(body, inputs, apply, lambda x: (x, None), jit_body)
    return [x for x, _ in results], [axis for _, axis in results]


def _differentiated(values: Any, tangents: Any, **settings: Any) -> tuple[Any, Any]:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_plain, **settings), tuple(values), tangents)


def _transposed(cotangents: Any, *values: Any, **settings: Any) -> list[Any]:
    unknown = {i: x.aval for i, x in enumerate(values) if ad.is_undefined_primal(x)}

    def linear(parts: dict[int, Any]) -> list[Any]:
        return _plain(*(parts.get(i, x) for i, x in enumerate(values)), **settings)

    (parts,) = jax.linear_transpose(linear, unknown)(list(map(ad.instantiate_zeros, cotangents)))
    return [parts.get(i) for i in range(len(values))]


_kernel_p = core.Primitive("kernel")
_kernel_p.multiple_results = True
_kernel_p.def_impl(_plain)
_kernel_p.def_abstract_eval(lambda *_, body, on_cpu: body.out_avals)
batching.primitive_batchers[_kernel_p] = _batched
ad.primitive_jvps[_kernel_p] = _differentiated
ad.primitive_transposes[_kernel_p] = _transposed
mlir.register_lowering(_kernel_p, mlir.lower_fun(_plain))
mlir.register_lowering(
    _kernel_p, mlir.lower_fun(lambda *values, body, on_cpu: on_cpu(body, *values)), platform="cpu"
)
