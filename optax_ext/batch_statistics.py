"""Flax's batch statistics, which come along with a model's weights but are never to be trained."""

from collections.abc import Callable
from typing import Any

import jax

from optax_ext.checks import PyTree


def statistics_mask(params: PyTree) -> PyTree:
    """For each leaf, whether it is one. None if there are none, or if there is nothing else."""

    def is_nnx_statistic(node: Any) -> bool:
        return type(node).__name__ == "BatchStat"

    def marked(path: tuple[Any, ...], node: PyTree) -> PyTree:
        is_statistic = is_nnx_statistic(node) or jax.tree_util.DictKey("batch_stats") in path
        return jax.tree.map(lambda _: is_statistic, node)

    mask = jax.tree.map_with_path(marked, params, is_leaf=is_nnx_statistic)
    return mask if len(set(jax.tree.leaves(mask))) == 2 else None


def map_statistics(function: Callable[[jax.Array], jax.Array], tree: PyTree) -> PyTree:
    """Changes only those leaves of a tree that is shaped like the weights."""
    if (mask := statistics_mask(tree)) is None:
        return tree
    return jax.tree.map(lambda is_statistic, x: function(x) if is_statistic else x, mask, tree)
