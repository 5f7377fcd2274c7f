"""What the loop can learn from an optimizer's state."""

from typing import Any

import jax
import optax

from optax_ext.checks import PyTree
from optax_ext.line_search.line import last_search
from optax_ext.second_order.levenberg_marquardt import LevenbergMarquardtState


def acceptance(state: PyTree) -> jax.Array | None:
    """Whether the last step passed the method's descent test, or None if it has no such test."""
    records = _records(state, lambda node: isinstance(node, tuple) and hasattr(node, "accepted"))
    return records[-1].accepted if records else None


def stored_value_and_grad(state: PyTree) -> tuple[jax.Array, PyTree] | None:
    """The loss and gradient at the new weights, if a line search ends the chain and has them."""
    search = last_search(state)
    if hasattr(search, "value") and getattr(search, "grad", None) is not None:
        return search.value, search.grad
    return None


def has_costly_steps(state: PyTree) -> bool:
    return bool(_records(state, lambda node: isinstance(node, LevenbergMarquardtState)))


def default_patience(state: PyTree) -> int:
    """How many steps a method may need to get past a rise of the validation loss."""
    if has_costly_steps(state):
        return 6
    has_search = acceptance(state) is not None or stored_value_and_grad(state) is not None
    return 50 if has_search else 500


def _records(state: optax.OptState, matches: Any) -> list[Any]:
    return list(filter(matches, jax.tree.leaves(state, is_leaf=matches)))
