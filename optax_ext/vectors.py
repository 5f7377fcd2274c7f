"""The weights as one flat vector, in a type precise enough for sums and solves."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext.checks import PyTree
from optax_ext.kernels import kernel, stored
from optax_ext.sharding import is_on_mesh

# XLA's CPU compiler splits a longer concatenation over threads, which makes it ten times slower.
_LONG = 2**15
FORMULA_WEIGHTS = 16  # So few weights may be a formula's, whatever their shapes.
MANY = 16  # Repeats of a kernel that are worth a little work at run time not to compile.


def working_dtype(tree: PyTree) -> np.dtype:
    """The widest type among the leaves, and at least float32."""
    dtypes = (jnp.result_type(leaf) for leaf in jax.tree.leaves(tree))
    return functools.reduce(jnp.promote_types, dtypes, np.dtype(np.float32))


def is_network(params: PyTree) -> bool:
    """Whether the weights look like layers. Others may each have their own units."""
    matrices = sum(leaf.ndim > 1 for leaf in jax.tree.leaves(params))
    return matrices > 1 and optax.tree.size(params) > FORMULA_WEIGHTS


def resolution(tree: PyTree) -> float:
    """The machine epsilon of the least precise leaf."""
    return max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(tree))


def spacing(tree: PyTree) -> jax.Array:
    """For each weight, about the distance to the next number of its type."""
    dtype = working_dtype(tree)
    return flatten([jnp.abs(x).astype(dtype) * resolution(x) for x in jax.tree.leaves(tree)])


def flatten(tree: PyTree, dtype: np.dtype | None = None) -> jax.Array:
    dtype = working_dtype(tree) if dtype is None else dtype
    return join([jnp.ravel(leaf).astype(dtype) for leaf in jax.tree.leaves(tree)])


def join(parts: Sequence[jax.Array]) -> jax.Array:
    """`jnp.concatenate`, for arrays of one type."""
    if len(parts) == 1 or sum(part.size for part in parts) < _LONG:
        return jnp.concatenate(parts)
    lengths = tuple(map(len, parts))
    plain = functools.partial(_join_at, _starts(lengths), lengths)
    return _with_shared_kernels(plain, _join_at, lengths, *parts)[0]


def split(array: jax.Array, lengths: Sequence[int]) -> list[jax.Array]:
    """Undoes `join`."""
    plain = functools.partial(jax.lax.split, sizes=lengths)
    return _with_shared_kernels(plain, _split_at, tuple(lengths), array)


def _join_at(starts: list[Any], lengths: Sequence[int], *parts: jax.Array) -> list[jax.Array]:
    joined = jnp.zeros((sum(lengths), *parts[0].shape[1:]), parts[0].dtype)
    for start, part in zip(starts, parts, strict=True):
        joined = jax.lax.dynamic_update_slice_in_dim(
            joined, part, start, 0, allow_negative_indices=False
        )
    return [joined]


def _split_at(starts: list[Any], lengths: Sequence[int], array: jax.Array) -> list[jax.Array]:
    cut = functools.partial(jax.lax.dynamic_slice_in_dim, array, allow_negative_indices=False)
    return list(map(cut, starts, lengths))


def _with_shared_kernels(
    plain: Callable[..., Any], at: Callable[..., Any], lengths: tuple[int, ...], *arrays: jax.Array
) -> list[jax.Array]:
    """`plain(*arrays)`, which a CPU computes as `at(starts, lengths, *arrays)` if lengths repeat.

    XLA compiles equal kernels once. But a constant offset makes each kernel that touches a part
    different from those for the other parts, so the offsets are hidden from it.
    """
    if len(lengths) - len(set(lengths)) < MANY or is_on_mesh(arrays):
        return list(plain(*arrays))
    # Not a closure, which would make each trace of a loss look like a new program.
    return kernel(plain, functools.partial(_at_hidden_starts, at, lengths), list(arrays))


def _at_hidden_starts(
    at: Callable[..., Any], lengths: Sequence[int], *arrays: jax.Array
) -> list[jax.Array]:
    return at(stored(_starts(lengths)), lengths, *arrays)


def _starts(lengths: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(lengths[:-1], initial=0))


def unflatten(vector: jax.Array, like: PyTree) -> PyTree:
    """Undoes `flatten`: the result has the structure, shapes and types of `like`."""
    leaves, structure = jax.tree.flatten(like)
    parts = split(vector, [leaf.size for leaf in leaves])
    pairs = zip(parts, leaves, strict=True)
    return jax.tree.unflatten(structure, [x.reshape(y.shape).astype(y.dtype) for x, y in pairs])


def stepped(weights: jax.Array, step: jax.Array, like: PyTree) -> jax.Array:
    """`weights + step` for flat vectors, rounded as `optax.apply_updates` rounds `like`."""
    if all(leaf.dtype == weights.dtype for leaf in jax.tree.leaves(like)):
        return weights + step
    return flatten(optax.apply_updates(unflatten(weights, like), unflatten(step, like)))


def per_weight(of_leaves: PyTree, like: PyTree) -> jax.Array:
    """A flat vector in which each weight has the number of its leaf."""
    return flatten(jax.tree.map(jnp.full_like, like, of_leaves))


def held_still(params: PyTree, free: PyTree) -> PyTree:
    """The same weights, with no derivative for the leaves that `free` marks false."""
    return jax.tree.map(lambda x, is_free: _with_slope(x, is_free.astype(x.dtype)), params, free)


@jax.custom_jvp
def _with_slope(leaf: jax.Array, slope: jax.Array) -> jax.Array:
    return leaf


# A multiple, not a `where`, so that the gradient of a dense layer stays an outer product.
_with_slope.defjvp(lambda x, tangents: (_with_slope(*x), x[1] * tangents[0]))


def dot(first: jax.Array, second: jax.Array) -> jax.Array:
    # Not `@`: XLA fuses this form with its neighbours, and it is exact on every device.
    return jax.lax.reduce_sum(terms := first * second, range(terms.ndim))


def norm(vector: jax.Array) -> jax.Array:
    """The Euclidean norm, also where the squares would overflow or underflow."""
    unit = largest(vector)
    # Not `divide`, whose zero would hide NaNs: XLA's CPU maximum of a long vector can skip them.
    scaled = vector / jnp.where(unit == 0, 1, unit)
    return unit * jnp.sqrt(dot(scaled, scaled))


def largest(tree: PyTree) -> jax.Array:
    """The largest size of any entry. Unlike `norm`, it reads each once and copies none."""
    sizes = (jnp.max(jnp.abs(leaf), initial=0) for leaf in jax.tree.leaves(tree))
    return functools.reduce(jnp.maximum, sizes).astype(working_dtype(tree))


def divide(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    """The quotient, and zero where the denominator is zero."""
    return jnp.where(denominator == 0, 0, numerator / jnp.where(denominator == 0, 1, denominator))


def projection(vector: jax.Array, onto: jax.Array) -> jax.Array:
    """The multiple of `onto` that is nearest to `vector`."""
    length = norm(onto)
    return divide(dot(vector, divide(onto, length)), length)


def random_signs(shape: tuple[int, ...]) -> jax.Array:
    """The same ones at each call."""
    return jax.random.rademacher(jax.random.key(0), shape, jnp.float32)


def all_finite(tree: PyTree) -> jax.Array:
    return functools.reduce(operator.and_, (jnp.isfinite(x).all() for x in jax.tree.leaves(tree)))


def changed_if(condition: jax.Array, change: Callable[[PyTree], PyTree], tree: PyTree) -> PyTree:
    """By a loop that runs once or never: unlike a `where` or a `cond`, that copies no array."""
    return jax.lax.fori_loop(0, condition.astype(jnp.int32), lambda _, tree: change(tree), tree)


def matmul(first: jax.Array, second: jax.Array) -> jax.Array:
    """`@`, without the coarse rounding that accelerators use for float32 by default."""
    return jnp.matmul(first, second, precision="highest")


def plus_diagonal(matrix: jax.Array, diagonal: jax.Array | float) -> jax.Array:
    if matrix.size < _LONG:  # A mask compiles sooner, but XLA would keep a large one in memory.
        return jnp.where(np.eye(len(matrix), dtype=bool), matrix + diagonal, matrix)
    return matrix.at[np.diag_indices(len(matrix))].add(diagonal, unique_indices=True)


def dot_with_rows(rows: jax.Array, vectors: Iterable[jax.Array]) -> jax.Array:
    """`vectors @ rows.T`, a vector at a time: on the CPU one product is up to ten times slower."""
    return jnp.stack([matmul(rows, vector) for vector in vectors])
