"""The sizes in which work is cut up, for each kind of device.

A CPU's are measured: its chunks stay in the cache. An accelerator waits for each turn of a loop, so
its chunks are as large as some hundred megabytes allow.
"""

from typing import NamedTuple

import jax


class Sizes(NamedTuple):
    examples_at_once: int  # In one pass through the model.
    narrow_width: int  # Layers up to this width are computed with the examples on the last axis.
    chunk_rows: int  # Of the Jacobian, for `JᵀJ`: at least so many rows,
    chunk_entries: int  # and about so many entries.
    panel_width: int  # Of `Jᵀ`. Narrower panels lose more in speed than they save in work.
    strip_rows: int  # Likewise for the strips of `JJᵀ`.
    kept_entries: int  # Of a Jacobian that stays in memory.
    kronecker_entries: int  # Of the gradients from which a Kronecker estimate is added up.
    lockstep_entries: int  # Of the Jacobians of many small fits.
    mini_batch: int  # Examples, where `minimize` draws its own.


CPU = Sizes(
    examples_at_once=2**15,
    narrow_width=31,
    chunk_rows=1024,
    chunk_entries=2**19,
    panel_width=128,
    strip_rows=200,
    kept_entries=2**25,
    kronecker_entries=2**22,
    lockstep_entries=2**15,
    mini_batch=256,
)
ACCELERATOR = Sizes(
    examples_at_once=2**17,
    narrow_width=0,
    chunk_rows=4096,
    chunk_entries=2**26,
    panel_width=1024,
    strip_rows=2048,
    kept_entries=2**27,
    kronecker_entries=2**26,
    lockstep_entries=2**24,
    mini_batch=1024,
)


def sizes() -> Sizes:
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR
