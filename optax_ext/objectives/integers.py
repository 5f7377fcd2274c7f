"""Integer data that wrap around or round away inside the user's function."""

import jax.numpy as jnp
import numpy as np

from optax_ext.data import check_fits_float32
from optax_ext.objectives.dataflow import ARITHMETIC, JOINING, Call, Node, sources

_EXACT = 2**24  # Float32 holds every whole number up to here.
_MOVING = JOINING | {"broadcast_in_dim", "reshape", "squeeze"}


def check_integers(call: Call) -> None:
    """Looks only at integers that become floats: a hash wraps around by design."""
    for node in call.nodes:
        if node.operation in ("convert_element_type", "dot_general") and _is(jnp.floating, node):
            integers = (x for x in node.operands if _is(jnp.integer, x) and call.is_given(x))
            for source in sources(integers, _MOVING):
                _check(call, source, node.dtype)


def _check(call: Call, node: Node, dtype: np.dtype) -> None:
    may_round = dtype == np.float32 and node.dtype.itemsize >= 4
    is_suspect = call.is_given(node) and node.size and (may_round or node.operation in ARITHMETIC)
    if not is_suspect or (values := call.values(node)) is None:
        return
    low, high, limits = float(values.min()), float(values.max()), jnp.iinfo(node.dtype)
    if low < limits.min or high > limits.max:
        raise ValueError(
            f"The loss computes with {call.label(node)} in {node.dtype}, where a result of "
            f"{low if low < limits.min else high:,.0f} wraps around. Convert the data to floats, "
            "with `.astype(float)`."
        )
    if may_round and max(-low, high) > _EXACT:
        check_fits_float32(values if len(values) > 1 else values[0], call.label(node))


def _is(kind: type, node: Node) -> bool:
    return jnp.issubdtype(node.dtype, kind)
