"""A record of bounded size, however long the run."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext.checks import PyTree

# Entry `i` goes to slot `i % _SLOTS`, and the stride between kept entries doubles whenever the
# slots are full. As their number is odd, a new entry only ever replaces one that is off the stride.
_SLOTS = 1023
_EMPTY = np.iinfo(np.int32).max


class Log(NamedTuple):
    """Entries with their steps. One slot more holds the latest entry that is off the stride."""

    steps: jax.Array
    entries: PyTree

    @staticmethod
    def starting_with(entry: PyTree) -> "Log":
        entries = jax.tree.map(lambda x: jnp.broadcast_to(x, (_SLOTS + 1, *jnp.shape(x))), entry)
        return Log(jnp.full(_SLOTS + 1, _EMPTY, jnp.int32).at[0].set(0), entries)

    def add(self, index: jax.Array, step: jax.Array, entry: PyTree) -> "Log":
        """Records the `index`-th entry, which belongs to `step`."""
        return self._write(jnp.where(is_kept(index), index % _SLOTS, _SLOTS), step, entry)

    def ending_with(self, step: jax.Array, entry: PyTree) -> "Log":
        """Makes this the last entry, in place of any for the same or a later step."""
        earlier = Log(jnp.where(self.steps < step, self.steps, _EMPTY), self.entries)
        return earlier._write(_SLOTS, step, entry)

    def in_order(self) -> "Log":
        """Sorted by step, with the last entry repeated in the unused slots."""
        last = jnp.sum(self.steps != _EMPTY) - 1
        order = jnp.argsort(self.steps)[jnp.minimum(jnp.arange(_SLOTS + 1), last)]
        return jax.tree.map(lambda column: column[order], self)

    def _write(self, slot: jax.Array | int, step: jax.Array, entry: PyTree) -> "Log":
        return jax.tree.map(
            lambda column, x: jax.lax.dynamic_update_index_in_dim(column, x, slot, 0),
            self,
            Log(step, entry),
        )


def is_kept(index: jax.Array) -> jax.Array:
    doublings = 32 - jax.lax.clz(index // _SLOTS)
    return index & ((1 << doublings) - 1) == 0


def trimmed(steps: PyTree, *entries: PyTree) -> PyTree:
    """The columns of an ordered log as NumPy arrays, without the repeats at the end."""
    length = int(np.argmax(np.asarray(steps))) + 1
    return jax.tree.map(lambda column: np.asarray(column)[:length], (steps, *entries))
