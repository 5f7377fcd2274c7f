"""Where the batch of each step comes from. No pause of a run changes them."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from optax_ext.checks import PyTree, checked_count, is_traced
from optax_ext.compiling import Traced, as_pytree, run_compiled, traced
from optax_ext.data import checked_data
from optax_ext.objectives.examples import count_examples
from optax_ext.objectives.least_squares import LeastSquares
from optax_ext.objectives.objective import Objective
from optax_ext.sharding import spread, traced_type

# The stop rules read all weights, so a method with cheap steps takes this many between two looks.
# The number is odd, so that weights that swing to and fro do not seem still.
CHEAP_STEPS = 51


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MiniBatches:
    """Shuffled anew for each epoch, whose last batch is filled up with its first examples."""

    key: jax.Array
    size: int = jax.tree.static()
    has_memory: ClassVar[bool] = False

    def round_length(self, data: PyTree) -> int:
        epoch = self._epoch_length(data)
        return epoch * math.ceil(CHEAP_STEPS / epoch)

    def batch_type(self, data: PyTree) -> PyTree:
        return jax.tree.map(lambda x: traced_type(x, (min(self.size, len(x)), *x.shape[1:])), data)

    def before_first(self, data: PyTree) -> dict[int, jax.Array]:
        return optax.tree.zeros_like(jax.eval_shape(self.draw, data, jnp.int32(0)))

    def draw(self, data: PyTree, round_number: jax.Array, *_: PyTree) -> dict[int, jax.Array]:
        """The rows for each step, by the size of their set: terms may have different ones."""
        epoch, steps = self._epoch_length(data), self.round_length(data)
        keys = jax.random.split(jax.random.fold_in(self.key, round_number), steps // epoch)

        def rows(count: int) -> jax.Array:
            shape = (epoch, min(self.size, count))
            shuffled = jax.vmap(lambda key: jnp.resize(jax.random.permutation(key, count), shape))
            return shuffled(keys).reshape(steps, -1)

        return {count: rows(count) for count in set(map(len, jax.tree.leaves(data)))}

    def batch(self, data: PyTree, rows: dict[int, jax.Array], step: jax.Array) -> PyTree:
        return spread(jax.tree.map(lambda leaf: leaf[rows[len(leaf)][step]], data))

    def _epoch_length(self, data: PyTree) -> int:
        return math.ceil(max(map(len, jax.tree.leaves(data))) / self.size)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Resampled:
    """`resample` gives a new batch for each round. The very first is the user's."""

    key: jax.Array
    resample: Traced  # Of a key, the weights and the last batch.
    every: Any
    # Whether it reads more than the key, so that a paused run has to keep its draw.
    has_memory: bool = jax.tree.static()

    def round_length(self, data: PyTree) -> Any:
        return self.every

    def batch_type(self, data: PyTree) -> PyTree:
        return data

    def before_first(self, data: PyTree) -> PyTree:
        return data

    def draw(self, data: PyTree, round_number: jax.Array, params: PyTree, last: PyTree) -> PyTree:
        batch = self.resample(jax.random.fold_in(self.key, round_number), params, last)
        if isinstance(data, Mapping) and isinstance(batch, Mapping):
            batch = {**data, **batch}
        if jax.tree.map(jnp.shape, batch) != jax.tree.map(jnp.shape, data):
            raise ValueError(
                f"`resample` gives the shapes {jax.tree.map(jnp.shape, batch)}, but `batch` has "
                f"{jax.tree.map(jnp.shape, data)}. Make them alike, or leave `batch` out."
            )

        def chosen(given: jax.Array, drawn: jax.Array) -> jax.Array:
            if jnp.issubdtype(drawn.dtype, jnp.floating) > jnp.issubdtype(
                given.dtype, jnp.floating
            ):
                raise TypeError(
                    f"`resample` gives {drawn.dtype} where `batch` has {given.dtype}, which would "
                    "cut off the fractions. Convert `batch` to floats, or leave it out."
                )
            return jnp.where(round_number == 0, given, drawn).astype(given.dtype)

        return jax.tree.map(chosen, data, batch)

    def batch(self, data: PyTree, drawn: PyTree, step: jax.Array) -> PyTree:
        return drawn


def first_batch(resample: Callable[..., PyTree], key: jax.Array | None, params: PyTree) -> PyTree:
    """For a run that is given none."""
    count = _count_arguments(resample)
    if count > 2:
        raise ValueError(
            "This `resample` changes the points that it has. Pass the first as `batch`."
        )
    key = jax.random.fold_in(jax.random.key(0) if key is None else key, 0)
    return run_compiled(Partial(_checked_draw, as_pytree(resample)), *(key, params)[:count])


def _count_arguments(resample: Callable[..., PyTree]) -> int:
    """Those without a default, of a key, the weights and the last batch."""
    return max(
        1,
        sum(
            argument.default is argument.empty and argument.kind <= argument.POSITIONAL_OR_KEYWORD
            for argument in inspect.signature(resample).parameters.values()
        ),
    )


def _reads_arguments(function: Traced, count: int) -> bool:
    program = function.traces[0].program.jaxpr
    read = {id(x) for eqn in program.eqns for x in eqn.invars} | set(map(id, program.outvars))
    return not read.isdisjoint(map(id, program.invars[-count:]))


def _check_is_constant(first: PyTree, second: PyTree) -> None:
    if not is_traced(first) and not jax.tree.all(jax.tree.map(np.array_equal, first, second)):
        raise ValueError(
            "`resample` draws without its key. It is traced, and not called at each round, so "
            "NumPy's generator or an iterator would give one batch for ever. Draw with "
            "`jax.random` from the key, or write a training loop of your own."
        )


def _checked_draw(resample: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    return checked_data(resample(*arguments), "resample(key)")


type Sampler = MiniBatches | Resampled


class Draw(NamedTuple):
    """What the sampler drew for one round. A run may pause within a round."""

    round_number: jax.Array
    drawn: PyTree


def unused_round(params: PyTree, state: PyTree) -> jax.Array:
    """Where a run starts that goes on from a state, which does not tell what rounds it has seen."""
    numbers = (x for x in jax.tree.leaves((params, state)) if jnp.issubdtype(x.dtype, jnp.number))
    bits = (
        jax.lax.bitcast_convert_type(x.real, f"uint{8 * x.real.dtype.itemsize}") for x in numbers
    )
    checksum: Any = sum(x.astype(np.uint32).sum(dtype=np.uint32) for x in bits)
    # An odd multiple spreads nearby sums, so that two runs are unlikely to share rounds.
    return ((checksum * np.uint32(2654435761) >> 3) + 2**29).astype(np.int32)


def make_sampler(
    loss: Objective,
    params: PyTree,
    batch: PyTree,
    batch_size: int | None,
    resample: Callable[..., PyTree] | None,
    resample_every: int,
    key: jax.Array | None,
) -> Sampler | None:
    """The sampler for these arguments of `minimize`, or None for the full batch."""
    if batch_size is None and resample is None:
        return None
    key = jax.random.key(0) if key is None else key
    if batch_size is None and resample is not None:
        every = checked_count("resample_every", resample_every)
        count = _count_arguments(resample)

        def draw(resample: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
            return _checked_draw(resample, *arguments[:count])

        function = traced(Partial(draw, as_pytree(resample)), (key, params, batch))
        if not _reads_arguments(function, len(jax.tree.leaves((key, params, batch)))):
            _check_is_constant(*(resample(*(key, params, batch)[:count]) for _ in range(2)))
        return Resampled(key, function, every, has_memory=count > 1)
    if resample is not None:
        raise ValueError("Pass `batch_size` or `resample`, not both: draw batches of that size.")
    if batch is None:
        raise ValueError("`batch_size` needs the data to draw from. Pass it as `batch`.")
    if not isinstance(loss, LeastSquares):  # Which checks its own, term by term.
        count_examples(batch)
    return MiniBatches(key, checked_count("batch_size", batch_size))
