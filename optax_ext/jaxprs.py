"""Reading traced programs: running them on other kinds of value, and telling them apart."""

import dataclasses
import functools
import hashlib
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from optax_ext.checks import PyTree

_HIGHEST_DERIVATIVE = 2  # That any method takes of a loss.
_RULE_PARAMETERS = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees")
_OPAQUE = ("while", "scan", "bitcast_convert_type")
_CLOSURE_DEPTH = 6  # A function may close over itself.
_of_jitted: weakref.WeakKeyDictionary[Any, dict[int, Hashable]] = weakref.WeakKeyDictionary()


def interpret[Value](
    traced: core.ClosedJaxpr,
    inputs: Sequence[Value],
    apply: Callable[[core.JaxprEqn, list[Value]], Sequence[Value]],
    constant: Callable[[Any], Value],
    body_of: Callable[[core.JaxprEqn], core.ClosedJaxpr | None],
) -> list[Value]:
    """The program's outputs. It steps into each equation that `body_of` gives a body for."""
    jaxpr = traced.jaxpr
    values = dict(zip(jaxpr.constvars, map(constant, traced.consts), strict=True))
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Value:
        return constant(atom.val) if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        operands, body = list(map(read, eqn.invars)), body_of(eqn)
        if body is None:
            outputs = apply(eqn, operands)
        else:
            outputs = interpret(body, operands, apply, constant, body_of)
        values.update(zip(eqn.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def jit_body(eqn: core.JaxprEqn) -> core.ClosedJaxpr | None:
    return eqn.params["jaxpr"] if eqn.primitive is primitives.jit_p else None


def bind(eqn: core.JaxprEqn, operands: Sequence[Any], **changed: Any) -> list[Any]:
    """The results of an equation on arrays, with some of its parameters changed."""
    settings = eqn.primitive.get_bind_params(eqn.params | changed)
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*operands, **settings)
    return list(result) if eqn.primitive.multiple_results else [result]


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """All equations, with those inside calls, loops and branches."""
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        yield from equations(inner)


def largest_array(function: Callable[..., Any], *arguments: PyTree) -> int:
    """The most entries of any array that `function` computes."""
    inside = equations(jax.make_jaxpr(function)(*arguments).jaxpr)
    return max((getattr(x.aval, "size", 1) for eqn in inside for x in eqn.outvars), default=1)


def has_custom_rules(jaxpr: core.Jaxpr) -> bool:
    return any(eqn.primitive in _DERIVATIVES for eqn in equations(jaxpr))


def has_forward_mode(function: Callable[..., Any], *arguments: PyTree) -> bool:
    """False if `function` holds a `custom_vjp`, whose forward mode fails only at lowering."""
    inside = equations(jax.make_jaxpr(function)(*arguments).jaxpr)
    return not any(eqn.primitive is primitives.custom_vjp_call_p for eqn in inside)


def has_reverse_mode(function: Callable[[PyTree], jax.Array], params: PyTree) -> bool:
    """False if the derivative passes through a `while_loop`.

    Only an attempt can tell: a loop is harmless under a custom rule or away from the weights.
    """
    try:
        jax.eval_shape(jax.grad(lambda params: function(params).sum()), params)
    except ValueError as error:
        if "while_loop" not in str(error):
            raise
        return False
    return True


def has_opaque_rules(jaxpr: core.Jaxpr) -> bool:
    """Whether the derivative of a custom rule's code may differ from that of its results.

    A bisection gives the right root, and nonsense for its slope.
    """

    def is_opaque(eqn: core.JaxprEqn) -> bool:
        try:
            rule = _DERIVATIVES[eqn.primitive](eqn)
        except Exception:  # It is raised again if the weights need this rule.
            return False
        return any(step.primitive.name in _OPAQUE for step in _outside_rules(rule.jaxpr))

    return any(is_opaque(x) for x in _outside_rules(jaxpr) if x.primitive in _DERIVATIVES)


def _outside_rules(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """`equations`, without the code that a derivative rule stands in for."""
    for eqn in jaxpr.eqns:
        yield eqn
        if eqn.primitive not in (*_DERIVATIVES, primitives.linear_solve_p):
            for inner in core.jaxprs_in_params(eqn.params):
                yield from _outside_rules(inner)


def fingerprint(jaxpr: core.Jaxpr, order: int = _HIGHEST_DERIVATIVE) -> Hashable:
    """Equal for programs that compute the same, up to this derivative, from equal constants."""
    numbers: dict[Any, int] = {}

    def defined(variables: Sequence[Any]) -> Hashable:
        numbers.update({var: len(numbers) + place for place, var in enumerate(variables)})
        return tuple(var.aval for var in variables)

    def used(atoms: Sequence[Any]) -> Hashable:
        return tuple(
            (x.aval, _contents(x.val)) if isinstance(x, core.Literal) else numbers[x] for x in atoms
        )

    inputs = defined([*jaxpr.constvars, *jaxpr.invars])
    steps = [(_operation(eqn, order), used(eqn.invars), defined(eqn.outvars)) for eqn in jaxpr.eqns]
    return inputs, tuple(steps), used(jaxpr.outvars)


def _operation(eqn: core.JaxprEqn, order: int) -> Hashable:
    if (body := jit_body(eqn)) is not None:  # JAX gives the same body for the same function.
        known = _of_jitted.setdefault(body, {})
        if order not in known:
            known[order] = _described(body, order)
        return eqn.primitive, known[order], _described(eqn.params | {"jaxpr": None}, order)
    if eqn.primitive not in _DERIVATIVES:
        return eqn.primitive, _described(eqn.params, order)
    # A custom rule is Python that has not run yet, so only a trace of it tells what it computes.
    settings = {name: value for name, value in eqn.params.items() if name not in _RULE_PARAMETERS}
    try:
        rule = _DERIVATIVES[eqn.primitive](eqn) if order else None
    except Exception as error:  # It is raised again if a method needs this derivative.
        rule = repr(type(error))
    return eqn.primitive, _described(settings, order), _described(rule, order - 1)


def _pushed_forward(eqn: core.JaxprEqn) -> Any:
    def push(operands: Any, tangents: Any) -> Any:
        return jax.jvp(functools.partial(bind, eqn), (operands,), (tangents,))

    return jax.make_jaxpr(push)([x.aval for x in eqn.invars], _tangents(eqn.invars))


def _pulled_back(eqn: core.JaxprEqn) -> Any:
    def pull(operands: Any, cotangents: Any) -> Any:
        outputs, pull_back = jax.vjp(functools.partial(bind, eqn), operands)
        return outputs, pull_back(cotangents)

    return jax.make_jaxpr(pull)([x.aval for x in eqn.invars], _tangents(eqn.outvars))


def _tangents(atoms: Sequence[Any]) -> list[Any]:
    return [atom.aval.to_tangent_aval() for atom in atoms]


_DERIVATIVES = {
    primitives.custom_jvp_call_p: _pushed_forward,
    primitives.custom_vjp_call_p: _pulled_back,
}


def _described(value: Any, order: int) -> Hashable:
    """A parameter of an equation, in a form that compares by value."""
    if isinstance(value, core.ClosedJaxpr):
        return fingerprint(value.jaxpr, order), tuple(map(_contents, value.consts))
    if isinstance(value, core.Jaxpr):
        return fingerprint(value, order)
    if isinstance(value, dict):
        return tuple(value), _described(tuple(value.values()), order)
    if isinstance(value, tuple | list):
        return tuple(_described(item, order) for item in value)
    if isinstance(value, np.ndarray | jax.Array):
        return _contents(value)
    return _closure(value) if callable(value) else _comparable(value)


def _closure(value: Any, depth: int = _CLOSURE_DEPTH) -> Hashable:
    """Each trace wraps a callback anew. The same code around the same variables does the same."""
    parts: Sequence[Any]
    if isinstance(value, types.FunctionType):
        cells: list[Any] = list(map(_Same, value.__closure__ or ()))  # It reads them when it runs.
        if value.__module__.startswith("jax."):  # Its wrappers' cells are new, but constant.
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            cells = [tuple(x.items()) if isinstance(x, dict) else x for x in cells]
        parts = [
            value.__code__,
            value.__globals__,
            value.__defaults__,
            value.__kwdefaults__,
            *cells,
        ]
    elif isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords, *value.keywords.values()]
    elif callable(value) and dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    else:
        return _comparable(value)
    return (type(value), *(_closure(part, depth - 1) for part in parts)) if depth else _Same(value)


def _comparable(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        return _Same(value)
    return type(value), value


def _contents(array: Any) -> Hashable:
    if isinstance(array, jax.core.Tracer | jax.Ref):
        return _Same(array)
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return _Same(array)
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return array.dtype, _contents(jax.random.key_data(array))
    array = np.asarray(array)
    return array.shape, array.dtype, hashlib.blake2b(array.tobytes()).digest()


@dataclasses.dataclass(frozen=True)
class _Same:
    """Equal only to the same object, which it keeps alive."""

    target: Any = dataclasses.field(compare=False)
    address: int = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "address", id(self.target))
