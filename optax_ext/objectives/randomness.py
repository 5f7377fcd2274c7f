"""Random draws that depend on which other examples go through the model at the same time."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from optax_ext.jaxprs import equations
from optax_ext.objectives.dataflow import Call, Node


def check_keys_per_example(calls: Iterable[Call]) -> None:
    """For methods that go through chunks. Under `vmap`, `rbg` reads only the first key."""
    for call in calls:
        for node in call.nodes:
            keys = [x for x in node.operands if x.inputs & call.example_bits and _may_be_key(x)]
            if keys and _holds_rbg(node):
                raise ValueError(
                    f"Each example draws from an `rbg` key of its own, made from "
                    f"{call.label(keys[0])}. Such draws change with the other examples, so the "
                    "curvature would be that of another loss. Make the keys from "
                    '`jax.random.key(seed, impl="threefry2x32")`, or use `ox.lbfgs()`.'
                )


def _may_be_key(node: Node) -> bool:
    return node.dtype == np.uint32 or jax.dtypes.issubdtype(node.dtype, jax.dtypes.prng_key)


def _holds_rbg(node: Node) -> bool:
    inside = (eqn for body in core.jaxprs_in_params(node.settings) for eqn in equations(body))
    return _is_rbg(node.operation, node.operands) or any(
        _is_rbg(eqn.primitive.name, [x.aval for x in eqn.invars]) for eqn in inside
    )


def _is_rbg(operation: str, operands: Sequence[Any]) -> bool:
    is_draw = operation == "random_bits" and "rbg" in str(operands[0].dtype)
    return is_draw or operation == "rng_bit_generator"
