"""Slips in the shapes of data, which broadcasting would turn into a wrong fit."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import jax
import numpy as np

from optax_ext.checks import PyTree
from optax_ext.objectives.dataflow import (
    ELEMENTWISE,
    JOINING,
    RESHAPING,
    Call,
    Node,
    descend,
    sources,
)

_FEWEST_EXAMPLES = 4  # An array may be as long as fewer by chance.
_FEWEST_IN_TUPLE = 8  # A shorter tuple is taken for columns, however few rows they have.
_CURVES = {"cos", "erf", "exp", "log", "logistic", "pow", "sin", "tanh"}


def check_shapes(call: Call) -> None:
    _check_rows_read(call)
    _check_column_against_row(call)
    if call.count is not None and call.count >= _FEWEST_EXAMPLES:
        _check_all_against_one(call)


@contextlib.contextmanager
def blaming_rows(batches: Mapping[str, PyTree]) -> Iterator[None]:
    """Explains the failure of a function that was given a list of rows, or a data frame."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if "string indexing" in str(error):
            advice = "A data frame becomes a matrix. To read columns by name, pass `dict(frame)`."
            raise TypeError(f"{error}\n{advice}") from error
        for name, batch in batches.items():
            for path, part in jax.tree.leaves_with_path(batch, is_leaf=_looks_like_rows):
                if _looks_like_rows(part):
                    advice = _rows_advice(name + jax.tree_util.keystr(path), part)
                    raise ValueError(f"{error}\n{advice}") from error
        raise


def _check_rows_read(call: Call) -> None:
    """A function that takes rows for columns reads only the first few."""
    if _looks_like_rows(call.data):
        read = sum(node.inputs & call.data_bits for node in call.nodes if node.operation == "input")
        if 0 < read.bit_count() <= call.data_bits.bit_count() * len(call.data[0]) / len(call.data):
            raise ValueError(_rows_advice(call.name, call.data))


def _looks_like_rows(data: PyTree) -> bool:
    """Whether it is a long sequence of short entries that are all alike."""
    if not (type(data) is list and data) and not (
        type(data) is tuple and len(data) >= _FEWEST_IN_TUPLE
    ):
        return False
    first = data[0]
    if not isinstance(first, tuple | list | dict) and not np.shape(first):
        return False
    shapes = jax.tree.map(np.shape, first)
    return len(data) > 2 * len(first) and all(jax.tree.map(np.shape, x) == shapes for x in data)


def _rows_advice(name: str, rows: PyTree) -> str:
    return (
        f"`{name}` looks like {len(rows)} rows, but each entry of a {type(rows).__name__} counts "
        "as an array over all examples. Pass `np.array(rows)`, or one array for each column."
    )


def _check_column_against_row(call: Call) -> None:
    """`(N, 1) - (N,)` is a slip if its square is never put to use as one, but only added up."""

    def is_slip(node: Node) -> bool:
        if len(node.shape) != 2 or len(node.operands) != 2 or node.operation not in ELEMENTWISE:
            return False
        (size, _), (row, column) = node.shape, sorted(node.operands, key=lambda x: x.shape)
        return (
            size > 1
            and (row.shape, column.shape) == ((1, size), (size, 1))
            and row.operation == "broadcast_in_dim"
            and call.is_given(row) != call.is_given(column)
            and all(x.inputs for x in node.operands)
            and not _has_new_axis(column)
        )

    if not (slips := set(filter(is_slip, call.nodes))):
        return
    totals = [node for node in call.nodes if node.operation == "reduce_sum" and not node.shape]
    for end in sources([*call.outputs, *totals], RESHAPING | JOINING | {"reduce_sum"}):
        squares = _entry_by_entry(end, end.shape.__eq__)
        if not any(map(_makes_axes, squares)):
            for slip in slips.intersection(squares):
                size, given = slip.shape[0], next(filter(call.is_given, slip.operands))
                raise ValueError(
                    f"The loss combines the shapes ({size}, 1) and ({size},), one of them from "
                    f"{call.label(given)}, and so compares every entry with every other. Give "
                    "both one shape, with `ravel`. If all pairs are meant, write `x[:, None]`."
                )


def _has_new_axis(column: Node) -> bool:
    """Whether the function itself made it by `x[:, None]`, which asks for all pairs."""
    parts = _entry_by_entry(column, column.shape.__eq__)
    return any(x.operation == "broadcast_in_dim" and x.operands[0].size > 1 for x in parts)


def _check_all_against_one(call: Call) -> None:
    """Refuses a result for one example whose length comes only from an array for all examples."""
    ends = sources(call.outputs, RESHAPING | JOINING)
    if call.is_criterion:
        ends = sources(ends, RESHAPING | JOINING | {"div"})
        ends = sources(ends, RESHAPING | JOINING | {"reduce_sum"})
    for end in ends:
        if call.count in end.shape and end.inputs & call.example_bits:
            parts = _entry_by_entry(end, lambda shape: call.count in shape)
            # A known function of the example and the array, such as `sin(k * t)`, samples a grid.
            curves = (x for x in parts if x.operation in _CURVES and call.is_given(x))
            if any(x.inputs & call.example_bits for x in curves):
                continue
            origins = list(filter(_makes_axes, parts))
            if origins and all(call.is_given(x) and not x.inputs & call.data_bits for x in origins):
                raise ValueError(
                    f"The loss sees one example at a time, but combines it with all {call.count} "
                    f"entries of {call.label(origins[0])}, as many as `{call.name}` has examples. "
                    "Put that array in the batch, so that each example gets its own entry. If all "
                    "are meant for each, give it a copy for each example there."
                )


def _entry_by_entry(end: Node, has_axes: Callable[[tuple[int, ...]], bool]) -> list[Node]:
    """The nodes with certain axes that `end` has those axes from."""

    def parts(node: Node) -> list[Node]:
        return [] if _makes_axes(node) else [x for x in node.operands if has_axes(x.shape)]

    return descend([end], parts)


def _makes_axes(node: Node) -> bool:
    return node.operation not in ELEMENTWISE and node.operation != "broadcast_in_dim"
