"""Differences of float64 data that the user's function takes after JAX has narrowed them."""

import jax.numpy as jnp
import numpy as np

from optax_ext.objectives.dataflow import PICKING, RESHAPING, Call, Node, sources

_MOST_ROUNDING = 0.01  # As a share of the differences' size.
_SAME = 1e-12  # Data that differ by less than this share differ by float64's own rounding.
_SAMPLE = 1024


def check_differences(call: Call) -> None:
    """Two columns may survive float32 while their difference, such as a duration, does not."""
    for node in call.nodes:
        if node.operation == "sub" and node.dtype == jnp.float32 and call.is_given(node):
            origins = sources(node.operands, RESHAPING | PICKING)
            if node.size and all(x.operation in ("input", "constant") for x in origins):
                _check(call, node)


def _check(call: Call, node: Node) -> None:
    samples = []
    for operand in node.operands:
        if (values := call.values(operand)) is None:
            return
        sample = values[:: max(1, len(values) // _SAMPLE)].astype(float)
        samples.append(sample.reshape(len(sample), -1))
    first, second = samples
    with np.errstate(all="ignore"):
        exact = first - second
        error = np.linalg.norm(first.astype(np.float32) - second.astype(np.float32) - exact)
        size = np.linalg.norm(exact)
        is_lost = error > _MOST_ROUNDING * size and size > _SAME * np.linalg.norm(first)
    if is_lost:
        raise ValueError(
            f"The loss subtracts nearly equal numbers in {call.label(node)}, and float32 changes "
            f"their differences by {error / size:.0%}. Take the differences in NumPy, or use "
            "float64. If they do not matter, pass `.astype(np.float32)`."
        )
