"""Collocation points that follow the residuals."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from optax_ext.checks import PyTree, check_range
from optax_ext.data import checked_data
from optax_ext.objectives.examples import count_examples
from optax_ext.objectives.least_squares import LeastSquares
from optax_ext.vectors import divide

_POOLS = 3  # Calls of `draw` for one choice.
_EVEN_SHARE = 0.5  # Keeps points where the fit is already good.


def adaptive_points(
    loss: LeastSquares,
    draw: Callable[[jax.Array], PyTree],
    share: float = 0.125,
    *,
    context: PyTree = None,
) -> Callable[[jax.Array, PyTree, PyTree], PyTree]:
    """A `resample` for `minimize` that moves some points to where the residuals are large.

    The new points are taken from three calls of `draw`, in proportion to `|r| / mean |r| + 0.5`.
    They replace points that are picked evenly.

    Args:
        loss: The objective, from `least_squares`.
        draw: `draw(key)` gives evenly spread points, in the form of `batch`. For a dict of terms,
            it gives just those whose points are to move.
        share: Of each term's points, how many are replaced each time.
        context: As for `minimize`.

    References:
        Wu et al., A comprehensive study of non-adaptive and residual-based adaptive sampling for
        physics-informed neural networks, 2023.
    """
    if not isinstance(loss, LeastSquares):
        raise TypeError("`adaptive_points` reads residuals. Pass a loss from `ox.least_squares`.")
    check_range("share", share, 0, 1, "(]")

    def resample(key: jax.Array, params: PyTree, batch: PyTree) -> PyTree:
        *keys, choice_key = jax.random.split(key, _POOLS + 1)
        pools = [checked_data(draw(key), "draw(key)") for key in keys]
        pool = jax.tree.map(lambda *parts: jnp.concatenate(parts), *pools)
        if not isinstance(loss.functions, Mapping):
            (only,) = loss.residuals(params, pool, context).values()
            return _replaced(choice_key, batch, pool, only, share)
        residuals = loss.residuals(params, {**batch, **pool}, context)
        term_keys = zip(pool, jax.random.split(choice_key, len(pool)), strict=True)
        return {
            name: _replaced(key, batch[name], pool[name], residuals[name], share)
            for name, key in term_keys
        }

    return resample


def _replaced(
    key: jax.Array, points: PyTree, pool: PyTree, residuals: jax.Array, share: float
) -> PyTree:
    count, (old_key, new_key) = count_examples(points), jax.random.split(key)
    number = min(max(1, round(share * count)), len(residuals))
    sizes = jnp.linalg.norm(residuals, axis=1)
    chances = divide(sizes, sizes.mean()) + _EVEN_SHARE
    new = jax.random.choice(new_key, len(sizes), (number,), replace=False, p=chances)
    old = jax.random.choice(old_key, count, (number,), replace=False)
    return jax.tree.map(lambda x, y: x.at[old].set(y[new].astype(x.dtype)), points, pool)
