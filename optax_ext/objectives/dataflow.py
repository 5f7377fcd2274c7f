"""What a user's traced function does with each of its inputs, as a graph that checks can read."""

import copy
import dataclasses
import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend import core

from optax_ext.checks import PyTree
from optax_ext.compiling import Traced
from optax_ext.jaxprs import interpret, jit_body
from optax_ext.objectives.examples import count_examples, example_type

RESHAPING = {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze"}
PICKING = {"slice", "unstack"}
JOINING = {"concatenate", "dynamic_update_slice", "stack"}
ELEMENTWISE = set(
    "abs add and clamp convert_element_type cos div eq erf exp exp2 expm1 ge gt integer_pow "
    "is_finite le log log1p log_sigmoid logistic lt max min mul ne neg not or pow rsqrt select_n "
    "sign sin sqrt square stop_gradient sub tanh".split()
)
# Functions of JAX that say more by their name than by their parts.
_KEPT_WHOLE = {"log_sigmoid", "log_softmax", "_one_hot"}
ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "square": np.square,
    "integer_pow": np.power,
}
# With these, JAX raises an integer to an array of powers.
_LOGIC: dict[str, Callable[..., np.ndarray]] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
}
_ON_BITS: dict[str, np.ufunc] = {"and": np.bitwise_and, "shift_right_logical": np.right_shift}
_FOLLOWED = {*RESHAPING, *PICKING, *ARITHMETIC, *_LOGIC}
_SAMPLE = 2**16


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    operation: str  # The name of a primitive or a function, "input" or "constant".
    shape: tuple[int, ...]
    dtype: Any
    settings: Mapping[str, Any]  # A primitive's parameters, and its `place` among the results.
    operands: tuple["Node", ...] = ()
    inputs: int = 0  # A bit for each input that it depends on.

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def descend(roots: Iterable[Node], parts_of: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """The roots and, once each, all nodes that `parts_of` leads to from them."""
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for node in found:
        new = dict.fromkeys(part for part in parts_of(node) if part not in seen)
        seen.update(new)
        found.extend(new)
    return found


def sources(roots: Iterable[Node], operations: set[str]) -> list[Node]:
    """The nodes that these operations make the roots from."""
    found = descend(roots, lambda node: node.operands * (node.operation in operations))
    return [node for node in found if node.operation not in operations]


class Call:
    """A traced function with its arguments: `(weights, data)`, and `context` if it is given.

    With `per_example`, the function sees one row of `data` at a time. `is_criterion` says that it
    gets a model's outputs for weights and targets for data, and ends by taking a mean.
    """

    def __init__(
        self,
        function: Traced,
        name: str,
        weights: PyTree,
        data: PyTree,
        *context: PyTree,
        per_example: bool = True,
        is_criterion: bool = False,
    ) -> None:
        per_example = per_example and bool(jax.tree.leaves(data))
        self.name, self.data, self.is_criterion = name, data, is_criterion
        self.count = count_examples(data, name) if per_example else None
        trace, constants = function.find(
            weights, example_type(data) if per_example else data, *context
        )
        self.function, self.arguments = function, (weights, data, context)
        self._groups = constants, weights, data, context
        self._leaves = jax.tree.leaves(self._groups)
        start, middle, end, _ = np.cumsum([len(jax.tree.leaves(x)) for x in self._groups]).tolist()
        self.weight_bits, self.data_bits = 2**middle - 2**start, 2**end - 2**middle
        self.example_bits = self.data_bits if per_example else 0
        if trace not in _graphs:
            _graphs[trace] = _graph(trace.program)
        self.nodes, self.outputs = _graphs[trace]
        self._values: dict[Node, np.ndarray | None] = {}

    @property
    def is_at_hand(self) -> bool:
        """Whether the function can be run now, as all its arrays have values."""
        return not any(map(_is_away, self._leaves))

    def is_given(self, node: Node) -> bool:
        """Whether it is made of the user's arrays, and not of the weights."""
        return bool(node.inputs) and not node.inputs & self.weight_bits

    def label(self, node: Node) -> str:
        """For errors, the first of the user's arrays that it is made of, with data first."""
        constants, weights, data, context = self._groups
        labels = ["an array that the loss closes over"] * len(constants)
        for name, tree in [("params", weights), (self.name, data), ("context", (*context, ())[0])]:
            paths = jax.tree.leaves_with_path(tree)
            labels += [f"`{name}{jax.tree_util.keystr(path)}`" for path, _ in paths]
        bits = node.inputs & self.data_bits or node.inputs & ~self.weight_bits
        return labels[(bits & -bits).bit_length() - 1]

    def used_numpy_data(self) -> Iterator[tuple[np.ndarray, str]]:
        """The leaves of `data` that JAX has yet to narrow and that affect the outputs, labelled."""
        used = functools.reduce(operator.or_, (node.inputs for node in self.outputs), 0)
        first = (self.data_bits & -self.data_bits).bit_length() - 1
        for place, (path, leaf) in enumerate(jax.tree.leaves_with_path(self.data), first):
            if used & 2**place and isinstance(leaf, np.ndarray | int | float):
                yield np.asarray(leaf), f"`{self.name}{jax.tree_util.keystr(path)}`"

    def sampled(self, dtype: type) -> "Call":
        """For `values` of some rows, with float64 data as `dtype`, and the weights as given."""
        stride = math.ceil((self.count or 1) / _SAMPLE)

        def prepared(place: int, leaf: Any) -> Any:
            if not self.data_bits & 2**place:
                return leaf
            if stride > 1:  # To slice one of JAX's arrays would compile.
                leaf = leaf[::stride] if isinstance(leaf, np.ndarray) else None
            is_double = isinstance(leaf, np.ndarray) and leaf.dtype == np.float64
            return leaf.astype(dtype) if is_double else leaf

        new = copy.copy(self)
        new.count, new.weight_bits = self.count and math.ceil(self.count / stride), 0
        new._leaves, new._values = list(itertools.starmap(prepared, enumerate(self._leaves))), {}
        return new

    def values(self, node: Node) -> np.ndarray | None:
        """With one row for each example, or one in all. Integers never wrap around here.

        None, unless NumPy can follow the node from arrays that are at hand.
        """
        pending = [node]  # An unrolled loop may be deeper than Python's stack.
        while pending:
            last = pending[-1]
            needed = last.operands if self._is_followed(last) else ()
            if missing := [x for x in needed if x not in self._values]:
                pending.extend(missing)
            elif pending.pop() not in self._values:
                self._values[last] = self._evaluate(last)
        return self._values[node]

    def _is_followed(self, node: Node) -> bool:
        if node.operation in _ON_BITS:  # On data, it may be cutting a hash down.
            return not node.inputs or node.dtype == bool
        is_quotient = node.operation == "div" and node.dtype.kind == "f"
        return (node.operation in _FOLLOWED or is_quotient) and not node.inputs & self.weight_bits

    def _evaluate(self, node: Node) -> np.ndarray | None:
        if node.operation == "constant":
            return _on_host(node.settings["value"], 1, node)
        if node.operation == "input" and self.is_given(node):
            rows = self.count if node.inputs & self.example_bits else 1
            return _on_host(self._leaves[node.inputs.bit_length() - 1], rows, node)
        if node.operation == "iota" and len(node.shape) == 1:
            return np.arange(node.size)[None]
        if not self._is_followed(node):
            return None
        operands: list[Any] = [self._values[x] for x in node.operands]
        return None if any(x is None for x in operands) else _applied(node, *operands)


def _is_away(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer | jax.Ref | jax.core.ShapedArray | None) or (
        isinstance(leaf, jax.Array) and not leaf.is_fully_addressable
    )


def _on_host(leaf: Any, rows: Any, node: Node) -> np.ndarray | None:
    if _is_away(leaf) or not isinstance(node.dtype, np.dtype):
        return None
    return np.asarray(leaf).reshape(rows, *node.shape)


def _applied(node: Node, first: np.ndarray, *others: np.ndarray) -> np.ndarray | None:
    settings, rows = node.settings, len(first)
    # A scalar operand lacks the others' axes.
    arrays = [
        np.expand_dims(x, tuple(range(x.ndim, 1 + len(node.shape)))) for x in (first, *others)
    ]
    if node.operation in _LOGIC:
        return _LOGIC[node.operation](*arrays)
    if node.operation in _ON_BITS:
        return _ON_BITS[node.operation](*(x.astype(int) for x in arrays))
    if node.operation in ARITHMETIC:
        exponent = [settings["y"]] if node.operation == "integer_pow" else []
        with np.errstate(all="ignore"):
            return ARITHMETIC[node.operation](*arrays, *exponent, dtype=float)
    if node.operation == "div":
        with np.errstate(all="ignore"):
            return np.divide(*arrays, dtype=float)
    if node.operation == "slice":
        strides = settings["strides"] or [1] * len(node.shape)
        return first[:, *map(slice, settings["start_indices"], settings["limit_indices"], strides)]
    if node.operation == "unstack":
        return first.take(settings["place"], settings["axis"] + 1)
    if node.operation == "broadcast_in_dim":
        new = [1 + i for i in range(len(node.shape)) if i not in settings["broadcast_dimensions"]]
        return np.broadcast_to(np.expand_dims(first, new), (rows, *node.shape))
    if node.operation == "convert_element_type" and node.dtype.kind != "f":
        return first if np.can_cast(node.operands[0].dtype, node.dtype) else None
    return first.reshape(rows, *node.shape)


_graphs: weakref.WeakKeyDictionary[Any, tuple[list[Node], list[Node]]] = weakref.WeakKeyDictionary()


def _graph(program: core.ClosedJaxpr) -> tuple[list[Node], list[Node]]:
    """The nodes that the outputs depend on, and the outputs."""
    constants = zip(program.jaxpr.constvars, program.consts, strict=True)
    passed = [var for var, value in constants if value is None]
    inputs = [
        Node("input", *_shape_and_type(var.aval), {}, inputs=2**place)
        for place, var in enumerate([*passed, *program.jaxpr.invars])
    ]
    closed_over = iter(inputs)

    def constant(value: Any) -> Node:
        if value is None:
            return next(closed_over)
        return Node("constant", *_shape_and_type(jax.typeof(value)), {"value": value})

    outputs = interpret(program, inputs[len(passed) :], _results, constant, _body)
    return descend(outputs, lambda node: node.operands), outputs


def _results(eqn: core.JaxprEqn, operands: list[Node]) -> list[Node]:
    name = eqn.params["name"] if jit_body(eqn) else eqn.primitive.name
    inputs = functools.reduce(operator.or_, (node.inputs for node in operands), 0)
    return [
        Node(name, *_shape_and_type(var.aval), eqn.params | {"place": i}, tuple(operands), inputs)
        for i, var in enumerate(eqn.outvars)
    ]


def _body(eqn: core.JaxprEqn) -> core.ClosedJaxpr | None:
    if eqn.primitive is core.primitives.custom_jvp_call_p:
        return eqn.params["call_jaxpr"]
    return None if eqn.params.get("name") in _KEPT_WHOLE else jit_body(eqn)


def _shape_and_type(aval: Any) -> tuple[tuple[int, ...], Any]:
    """A token has neither."""
    return getattr(aval, "shape", ()), getattr(aval, "dtype", None)
