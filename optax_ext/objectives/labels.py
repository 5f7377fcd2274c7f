"""Labels that a loss would misread without any error."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext.objectives.dataflow import PICKING, RESHAPING, Call, Node, descend, sources

_LOGARITHMS = {"log", "log1p", "log_sigmoid"}
_RENUMBER = "as `np.unique(labels, return_inverse=True)[1]` does"
_IGNORED = 255  # Labels from here on mark, by custom, what a one-hot loss is to skip.


def check_labels(call: Call) -> None:
    _check_indices(call)
    _check_one_hot(call)
    _check_probabilities(call)
    if call.is_criterion:
        _check_margins(call)


def _check_indices(call: Call) -> None:
    for node in call.nodes:
        for index, size in _indices(node):
            if _is_misread(call, node, index, size) and not _may_be_masked(call, node):
                raise _out_of_range(call, index, size)


def _is_misread(call: Call, lookup: Node, index: Node, size: int) -> bool:
    if (labels := _given_values(call, index)) is None:
        return False
    low, high = labels.min(), labels.max()
    if not index.inputs & call.data_bits:  # It may be a stencil, meant to be clamped or to wrap.
        gives_nan = lookup.settings.get("fill_value") is not None
        is_on_classes = gives_nan or lookup.operands[0].operation == "log_softmax"
        return is_on_classes and (high >= size or _are_signs(labels, size))
    if high >= size or low < (0 if call.is_criterion else -size):
        return True
    # Counting from the end is fine while it meets no other label.
    return low < 0 and bool(np.isin(labels[labels < 0].astype(int) + size, labels).any())


def _are_signs(labels: np.ndarray, size: int) -> bool:
    return bool(size == 2 and (labels.min(), labels.max()) == (-1, 1) and labels.all())


def _indices(node: Node) -> Iterator[tuple[Node, int]]:
    """What it looks up single entries by, each with the length of that axis."""
    if node.operation == "dynamic_slice":
        indices, axes = node.operands[1:], range(len(node.shape))
    elif node.operation == "gather" and not _handles_any_index(node):
        index = _unshaped(node.operands[1])
        indices = index.operands if index.operation == "concatenate" else (index,)
        axes = node.settings["dimension_numbers"].start_index_map
    else:
        return
    for index, axis in zip(indices, axes, strict=True) if len(indices) == len(axes) else ():
        if node.settings["slice_sizes"][axis] == 1:
            index = _unshaped(index)
            # JAX counts from the end by `where(index < 0, index + size, index)`.
            if index.operation == "select_n" and _is_wrapping(*index.operands):
                index = _unshaped(index.operands[1])
            yield index, node.operands[0].shape[axis]


def _handles_any_index(gather: Node) -> bool:
    fill = gather.settings["fill_value"]
    has_fill = fill is not None and not np.isnan(fill)
    return has_fill or gather.settings["mode"] is jax.lax.GatherScatterMode.CLIP


def _is_wrapping(condition: Node, *cases: Node) -> bool:
    return condition.operation == "lt" and cases[-1].operation == "add"


def _check_one_hot(call: Call) -> None:
    for node, factor, other in _products(call):
        given = _unshaped(factor)
        is_on_classes = other.operation == "log_softmax" and other.shape[-1:] > (1,)
        if is_on_classes and factor.shape[-1:] in [(), (1,)] and _is_given(call, given):
            is_only_target = call.is_criterion and given.inputs == call.data_bits
            may_be_labels = is_only_target or jnp.issubdtype(given.dtype, jnp.integer)
            if may_be_labels and not _is_class_picked(call, node):
                raise ValueError(
                    f"The loss needs a probability for each of {other.shape[-1]} classes, but "
                    f"{call.label(given)} gives it one number. Use "
                    "`optax.softmax_cross_entropy_with_integer_labels`, or `jax.nn.one_hot`."
                )
        if is_on_classes and given.operation == "_one_hot":
            _check_encoded(call, given, node)
    for node in call.nodes if call.is_criterion else ():
        if node.operation == "_one_hot":
            _check_encoded(call, node, node)


def _is_class_picked(call: Call, product: Node) -> bool:
    """Whether other data go on to pick its class, so that its own factor is a weight or a mask."""
    return any(
        later.operation in ("mul", "gather", "dynamic_slice")
        and product in sources(later.operands, RESHAPING | {"neg"})
        and any(
            call.is_given(x) and (later.operation != "mul" or x.shape[-1:] == product.shape[-1:])
            for x in later.operands
        )
        for later in call.nodes
    )


def _check_encoded(call: Call, one_hot: Node, use: Node) -> None:
    index = _unshaped(one_hot.operands[0])
    if (labels := _given_values(call, index)) is not None:
        size = one_hot.size // index.size
        # Outside a softmax, a row of zeros may stand for a background or reference class.
        classes = size + (use is one_hot and labels.min() == 0)
        is_past = np.any((labels >= classes) & (labels < _IGNORED))
        if (is_past or _are_signs(labels, size)) and not _may_be_masked(call, use):
            raise _out_of_range(call, index, size)


def _check_probabilities(call: Call) -> None:
    """The binary cross-entropy is known by its two products, `y log p` and `(1 - y) log q`."""
    products = [
        (node, *sources([factor], RESHAPING | {"neg"}))
        for node, factor, other in _products(call)
        if _unshaped(other).operation in _LOGARITHMS
    ]
    plain = {factor.inputs for _, factor in products if _is_given(call, factor)}
    for node, factor in products:
        if factor.inputs not in plain or (given := _subtracted_from_one(call, factor)) is None:
            continue
        labels = _given_values(call, given)
        # Probabilities that were computed may be off by their rounding.
        is_outside = labels is not None and np.any(np.abs(labels - 0.5) > 0.501)
        if is_outside and not _may_be_masked(call, node):
            raise ValueError(
                f"The binary cross-entropy needs labels from 0 to 1, but {_range(call, given)}. "
                f"Number the two classes 0 and 1, {_RENUMBER}."
            )


def _check_margins(call: Call) -> None:
    """The hinge loss, `max(0, 1 - y z)`, learns nothing from a label of zero."""
    margins = (x for node in call.nodes if node.operation == "max" for x in node.operands)
    for margin in margins:
        if (product := _subtracted_from_one(call, margin)) is None or product.operation != "mul":
            continue
        for given in map(_unshaped, product.operands):
            labels = _given_values(call, given)
            is_binary = labels is not None and (labels.min(), labels.max()) == (0, 1)
            if is_binary and given.inputs == call.data_bits and not _may_be_masked(call, margin):
                raise ValueError(
                    f"The hinge loss needs the labels -1 and 1, but {_range(call, given)}. "
                    "Pass `2 * labels - 1`."
                )


def _products(call: Call) -> Iterator[tuple[Node, Node, Node]]:
    """Each product of data with what the weights decide, and those two factors."""
    for node in call.nodes:
        if node.operation == "mul":
            for factor, other in (node.operands, node.operands[::-1]):
                if call.is_given(factor) and other.inputs & call.weight_bits:
                    yield node, factor, other


def _subtracted_from_one(call: Call, node: Node) -> Node | None:
    if node.operation != "sub" or node.operands[0].inputs:
        return None
    is_one = np.all(call.values(node.operands[0]) == 1)
    return _unshaped(node.operands[1]) if is_one else None


def _unshaped(node: Node) -> Node:
    return sources([node], RESHAPING)[0]


def _is_given(call: Call, node: Node) -> bool:
    """Whether it is one of the user's arrays or a part of one, with no arithmetic done."""
    return call.is_given(node) and sources([node], RESHAPING | PICKING)[0].operation == "input"


def _given_values(call: Call, node: Node) -> np.ndarray | None:
    return call.values(node) if node.size and _is_given(call, node) else None


def _may_be_masked(call: Call, node: Node) -> bool:
    """Whether data may switch its result off later, as they do for padding and missing labels."""

    def is_mask(x: Node) -> bool:
        return call.is_given(x) and (x.size > 1 or bool(x.inputs & call.example_bits))

    def masked_operands(later: Node) -> list[Node]:
        can_mask = later.operation not in ("add", "sub", "div")
        masks = {x for x in later.operands if can_mask and is_mask(x)}
        return [x for x in later.operands if masks - {x}]

    masked = (x for later in call.nodes for x in masked_operands(later))
    return node in descend(masked, lambda x: x.operands)


def _out_of_range(call: Call, index: Node, size: int) -> ValueError:
    return ValueError(
        f"The labels pick one of {size} classes or entries, from 0 to {size - 1}, but "
        f"{_range(call, index)}. Number them from 0, {_RENUMBER}, and give the model an output "
        "for each."
    )


def _range(call: Call, node: Node) -> str:
    labels = np.asarray(call.values(node))
    return f"{call.label(node)} runs from {np.nanmin(labels):g} to {np.nanmax(labels):g}"
