"""Limited-memory BFGS, in the compact form: a few matrix products in place of a loop over pairs."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree, checked_count, untraceable
from optax_ext.second_order.direction import Direction, Move, headroom
from optax_ext.vectors import changed_if, dot, dot_with_rows, flatten, matmul

_MOST_HEADROOM = 10


def scale_by_lbfgs(
    memory_size: int = 10, *, tuned_start: bool = False
) -> optax.GradientTransformationExtraArgs:
    """`scale_by_bfgs` from only the last `memory_size` pairs, on `(y·s / y·y) I` of the newest.

    Unlike Optax's, it skips pairs without positive curvature, so its direction is always downhill.

    Args:
        memory_size: The number of pairs to keep.
        tuned_start: Enlarges that multiple of the identity, by up to 10 for many weights. The
            direction then needs a search that finds its own first trial.

    References:
        Byrd, Nocedal and Schnabel, Representations of quasi-Newton matrices and their use in
        limited memory methods, 1994.
    """
    size = checked_count("memory_size", memory_size)
    # `optax.inject_hyperparams` traces the size in `update`, which reads it from the state.
    return LBFGS(tuned_start, None if isinstance(size, jax.core.Tracer) else size).transformation()


def scale_by_one_step_secant() -> optax.GradientTransformationExtraArgs:
    """BFGS from the scaled identity at every step, which is `scale_by_lbfgs` with one pair.

    References:
        Battiti, First- and second-order methods for learning: between steepest descent and
        Newton's method, 1992.
    """
    return scale_by_lbfgs(memory_size=1)


class LBFGSMemory(NamedTuple):
    """Pairs with `s·y = 1` in a ring. The small matrices run from the oldest to the newest."""

    pairs: jax.Array  # Of shape (memory, 2, weights).
    sy: jax.Array  # `s_i·y_j`, of which only the upper triangle is used.
    yy: jax.Array
    oldest: jax.Array  # Its place in the ring.
    kept: jax.Array

    def kept_if(self, condition: jax.Array) -> "LBFGSMemory":
        """Forgets all pairs unless `condition` holds."""
        sy, yy, kept = (jnp.where(condition, x, 0) for x in (self.sy, self.yy, self.kept))
        return self._replace(sy=sy, yy=yy, kept=kept)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LBFGS(Direction):
    needs_loss = False
    tuned_start: bool = jax.tree.static()
    size: int | None = jax.tree.static()

    def empty_memory(self, params: PyTree) -> LBFGSMemory:
        weights = flatten(params)
        if self.size is None:
            raise TypeError(untraceable("memory_size"))
        pairs = jnp.zeros((self.size, 2, weights.size), weights.dtype)
        sy, yy = (jnp.zeros((self.size, self.size), weights.dtype) for _ in range(2))
        return LBFGSMemory(pairs, sy, yy, jnp.int32(0), jnp.int32(0))

    def direction(self, move: Move, memory: LBFGSMemory) -> tuple[jax.Array, LBFGSMemory]:
        s, y, has_pair = move.unit_pair()
        size = len(memory.pairs)
        pairs = changed_if(
            has_pair,
            lambda ring: jax.lax.dynamic_update_index_in_dim(
                ring, jnp.stack([s, y]), memory.oldest, 0
            ),
            memory.pairs,
        )
        oldest, count = (
            (memory.oldest + has_pair) % size,
            jnp.minimum(memory.kept + has_pair, size),
        )

        rows, age = pairs.reshape(2 * size, -1), jnp.arange(size)
        products = dot_with_rows(rows, [y, move.updates]).reshape(2, size, 2)
        is_kept = age >= size - count
        (s_y, y_y), (s_g, y_g) = is_kept * products[:, (oldest + age) % size].mT
        sy = jnp.where(has_pair, _shifted(memory.sy, s_y), memory.sy)
        yy = jnp.where(has_pair, _shifted(memory.yy, y_y), memory.yy)

        gamma = (headroom(s.size, _MOST_HEADROOM) if self.tuned_start else 1) / yy[-1, -1]
        of_y = _solve(sy, s_g, transposed=False)
        of_s = _solve(sy, is_kept * (of_y + gamma * (matmul(yy, of_y) - y_g)), transposed=True)
        shares = jnp.stack([of_s, -gamma * of_y], axis=1)[(age - oldest) % size]
        direction = gamma * move.updates + matmul(shares.ravel(), rows)

        energy = dot(direction, move.updates)
        is_downhill = ((energy > 0) & jnp.isfinite(energy)) | jnp.all(move.updates == 0)
        is_usable = (count > 0) & is_downhill & ~move.has_failed
        memory = LBFGSMemory(pairs, sy, yy, oldest, count).kept_if(is_usable)
        return move.or_steepest(direction, is_usable), memory


def _shifted(matrix: jax.Array, newest: jax.Array) -> jax.Array:
    """Drops the first row and column, and adds `newest` as the last of both."""
    return jnp.block([[matrix[1:, 1:], newest[:-1, None]], [newest[None]]])


def _solve(upper: jax.Array, rhs: jax.Array, transposed: bool) -> jax.Array:
    return jax.scipy.linalg.solve_triangular(upper, rhs, int(transposed), unit_diagonal=True)
