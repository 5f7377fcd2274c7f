"""The residuals at given weights, their Jacobian's rows, and products with it."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree
from optax_ext.curvature.derivatives import attempted, jvp
from optax_ext.curvature.outer_products import Outer, with_outer_products
from optax_ext.jaxprs import has_forward_mode, has_opaque_rules, has_reverse_mode, largest_array
from optax_ext.kernels import stored
from optax_ext.objectives.examples import Add, Term, map_in_chunks, sum_over_chunks
from optax_ext.objectives.objective import BoundLoss
from optax_ext.sharding import replicated, spread
from optax_ext.vectors import (
    MANY,
    flatten,
    held_still,
    per_weight,
    stepped,
    unflatten,
    working_dtype,
)

type Mode = Literal["forward", "reverse"]

# The Jacobian's columns for one leaf of the weights: a (rows, size) matrix, an `Outer` whose
# factors have the shapes (rows, uses, m) and (rows, uses, n), or None if they are all zero.
type Block = jax.Array | Outer | None

# An example with many residuals is differentiated in up to this many directions at a time, as each
# takes a copy of its activations. Those may have this many entries, or a quarter of its Jacobian's.
_DIRECTIONS_AT_ONCE, _ENTRIES_AT_ONCE = 128, 2**22

# Where a model has no second derivative, it is a difference of slopes this far along the step.
_DIFFERENCE_STEP = 0.1


class Linearization:
    """All terms as one vector `r`, scaled so that they add `r·r` to the loss, and its Jacobian `J`.

    Vectors in the space of the weights are flat. `J` has zero columns for the leaves that `free`
    marks false.
    """

    def __init__(
        self, terms: Sequence[Term], params: PyTree, jacobian: str, free: PyTree = None
    ) -> None:
        self.params = params
        self.free = 1.0 if free is None else per_weight(free, params)
        # Only the rows need the model changed. For products it is cheaper to mask the vector.
        still = functools.partial(held_still, free=free)
        self.terms = terms if free is None else [_of_other_weights(term, still) for term in terms]
        self.dtype = working_dtype(params)
        self.weights = flatten(params)
        # Traced once for all its uses.
        self.residuals_at = jax.jit(functools.partial(scaled_residuals, terms))
        self.widths = [term.width(params) for term in terms]
        self.heights = [t.count * width for t, width in zip(terms, self.widths, strict=True)]
        self._has_forward = has_forward_mode(self.residuals_at, params)
        self.modes = [self._mode(jacobian, width) for width in self.widths]
        if self._has_reverse and jacobian != "forward":
            self.residuals, self._pull_back = jax.vjp(self.residuals_at, params)
        else:
            self.residuals, self._pull_back = self.residuals_at(params), self._forward_pull_back

    def magnified(self, factor: jax.Array) -> "Linearization":
        """With `r` and `J` multiplied by `factor`."""
        new = copy.copy(self)
        new.terms = [dataclasses.replace(t, weight=t.weight * factor**2) for t in self.terms]
        new.residuals = factor * self.residuals
        new.residuals_at = jax.jit(lambda params: factor * self.residuals_at(params))
        new._pull_back = lambda vector: self._pull_back(factor * vector)
        return new

    def pulled_by(self, pull: Callable[[jax.Array], jax.Array]) -> "Linearization":
        """With another way to compute `Jᵀ vector`."""
        new = copy.copy(self)
        new._pull_back = pull
        return new

    def moved(self, step: jax.Array) -> PyTree:
        return unflatten(stepped(self.weights, step, self.params), self.params)

    def blocks_at(self, params: PyTree) -> list[list[Block]]:
        """The whole Jacobian: for each term, a block per leaf."""
        return [
            jacobian_blocks(
                term,
                mode,
                params,
                spread(term.examples),
                jnp.full(term.count, term.scale(width, self.dtype)),
            )
            for term, mode, width in zip(self.terms, self.modes, self.widths, strict=True)
        ]

    def pull(self, vector: jax.Array) -> jax.Array:
        """`Jᵀ vector`."""
        return self.free * flatten(self._pull_back(vector), self.dtype)

    def push(self, direction: jax.Array, at: PyTree = None) -> jax.Array:
        """`J direction`, with `J` taken at other weights if they are given."""
        return self._slope(self._tangent(direction), self.params if at is None else at)

    def pusher(self) -> Callable[[jax.Array], jax.Array]:
        """`push`, for many directions: it keeps the activations."""
        if not self._has_forward:
            return self.push
        _, slope = jax.linearize(self.residuals_at, self.params)
        return lambda direction: slope(self._tangent(direction))

    def push_twice(self, direction: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The first and the second derivative of the residuals along `direction`."""
        tangent = self._tangent(direction)
        slope_at = functools.partial(self._slope, tangent)
        if not has_opaque_rules(jax.make_jaxpr(self.residuals_at)(self.params).jaxpr):
            exact = attempted(jvp, jax.jit(slope_at), self.params, tangent)
            if exact is not None:
                return exact
        ahead = optax.tree.add_scale(self.params, _DIFFERENCE_STEP, tangent)
        slope = slope_at(self.params)
        return slope, (slope_at(ahead) - slope) / _DIFFERENCE_STEP

    def _tangent(self, direction: jax.Array) -> PyTree:
        return unflatten(self.free * direction, self.params)

    @functools.cached_property
    def _has_reverse(self) -> bool:
        return has_reverse_mode(self.residuals_at, self.params)

    @functools.cached_property
    def _has_jvp(self) -> bool:
        trial = functools.partial(jax.eval_shape, functools.partial(jvp, self.residuals_at))
        return self._has_forward or attempted(trial, self.params, self.params) is not None

    def _mode(self, jacobian: str, width: int) -> Mode:
        if jacobian == "forward" and not self._has_forward:
            raise ValueError(
                'A `custom_vjp` in the model has no forward mode. Use `jacobian="auto"`.'
            )
        if jacobian == "reverse" and not self._has_reverse:
            raise ValueError(
                'A `while_loop` in the model has no reverse mode. Use `jacobian="auto"`.'
            )
        if jacobian == "auto":
            is_forward = not self._has_reverse or (width > self.weights.size and self._has_jvp)
        else:
            is_forward = jacobian == "forward"
        return "forward" if is_forward else "reverse"

    def _forward_pull_back(self, vector: jax.Array) -> PyTree:
        return jax.jacfwd(lambda params: self.residuals_at(params) @ vector)(self.params)

    def _slope(self, tangent: PyTree, params: PyTree) -> jax.Array:
        if self._has_jvp:
            return jvp(self.residuals_at, params, tangent)[1]
        return _joined(
            [
                term.scale(width, self.dtype) * _slope_from_rows(term, params, tangent)
                for term, width in zip(self.terms, self.widths, strict=True)
            ]
        )


def scaled_residuals(terms: Sequence[Term], params: PyTree) -> jax.Array:
    """One vector, whose square is what the terms add to the loss."""
    dtype, parts = working_dtype(params), [term.residuals(params) for term in terms]
    pairs = zip(terms, parts, strict=True)
    return _joined([term.scale(r.shape[1], dtype) * r.ravel().astype(dtype) for term, r in pairs])


def linearized(
    loss: BoundLoss, params: PyTree, jacobian: str = "auto", free: PyTree = None
) -> Linearization:
    """Of a structured objective, by the weights that the optimizer sees."""
    terms = loss.objective.squares_at(loss.with_frozen(params), loss.batch, loss.context)
    terms = [_of_other_weights(term, loss.with_frozen) for term in terms]
    return Linearization(terms, params, jacobian, free)


def _of_other_weights(term: Term, to_own: Callable[[PyTree], PyTree]) -> Term:
    return dataclasses.replace(
        term, example_residuals=lambda p, example: term.example_residuals(to_own(p), example)
    )


def jacobian_blocks(
    term: Term, mode: Mode, params: PyTree, examples: PyTree, factors: jax.Array
) -> list[Block]:
    """One block per leaf, for the residuals of `examples`, each multiplied by its factor."""
    of_example = _forward_blocks if mode == "forward" else _reverse_blocks
    blocks = jax.vmap(functools.partial(of_example, term, params))(examples, factors)
    return jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), blocks)


def filled_blocks(
    term: Term, mode: Mode, params: PyTree, examples: PyTree, factors: jax.Array
) -> list[jax.Array | Outer]:
    """`jacobian_blocks`, with zeros for the leaves that the term does not use."""
    blocks, rows = jacobian_blocks(term, mode, params, examples, factors), term.width(params)
    return [
        jnp.zeros((len(factors) * rows, leaf.size), factors.dtype) if block is None else block
        for block, leaf in zip(blocks, jax.tree.leaves(params), strict=True)
    ]


def sum_over_rows(
    function: Callable[[list[jax.Array | Outer]], PyTree],
    term: Term,
    mode: Mode,
    params: PyTree,
    chunk_length: int,
    sample: float = math.inf,
    add: Add | None = None,
) -> PyTree:
    """Adds up a function of the term's blocks over chunks of examples, or over about `sample`."""
    width, dtype = term.width(params), working_dtype(params)
    stride = max(1, int(term.count / sample))

    def of_chunk(examples: PyTree, counts: jax.Array) -> PyTree:
        factors = jnp.where(counts, term.scale(width, dtype) * stride**0.5, 0)
        return function(filled_blocks(term, mode, params, examples, factors))

    return sum_over_chunks(of_chunk, term.examples, term.count, chunk_length, stride, add)


def columns(block: jax.Array | Outer) -> jax.Array:
    """The block as a plain (rows, size) matrix."""
    if not isinstance(block, Outer):
        return block
    left, right = block
    if left.shape[1] == 1:
        return jax.lax.collapse(left[:, 0, :, None] * right[:, 0, None, :], 1)
    return jax.lax.collapse(jnp.einsum("rkm,rkn->rmn", left, right), 1)


def multiply(blocks: list[Block], vector: PyTree, rows: int) -> jax.Array:
    """The product of the rows with a vector that is shaped like the weights."""
    parts = [jnp.zeros(rows, working_dtype(vector))]
    for block, leaf in zip(blocks, jax.tree.leaves(vector), strict=True):
        if isinstance(block, Outer):
            matrix = leaf.reshape(block.left.shape[2], block.right.shape[2])
            parts.append(jnp.sum((block.left @ matrix) * block.right, axis=(1, 2)))
        elif block is not None:
            parts.append(block @ leaf.ravel())
    # XLA would make one huge kernel of a long sum.
    return stored(jnp.stack(parts)).sum(axis=0) if len(parts) > MANY else sum(parts[1:], parts[0])


def _forward_blocks(term: Term, params: PyTree, example: PyTree, factor: jax.Array) -> list[Block]:
    weights = flatten(params)

    def column(index: jax.Array) -> jax.Array:
        direction = unflatten(jax.nn.one_hot(index, weights.size, dtype=weights.dtype), params)
        _, slope = jvp(lambda p: term.example_residuals(p, example), params, direction)
        return factor * slope.astype(weights.dtype)

    at_once = _directions_at_once(term, params, example)
    transposed = jax.lax.map(column, jnp.arange(weights.size), batch_size=at_once)
    return list(jax.lax.split(transposed.T, [leaf.size for leaf in jax.tree.leaves(params)], 1))


def _reverse_blocks(term: Term, params: PyTree, example: PyTree, factor: jax.Array) -> list[Block]:
    residuals, pull_back = jax.vjp(lambda p: term.example_residuals(p, example), params)
    dtype = working_dtype(params)

    def compact(gradient: Block) -> Block:
        if isinstance(gradient, Outer):
            (uses, m), (_, n) = gradient.left.shape, gradient.right.shape
            left, right = factor * gradient.left.astype(dtype), gradient.right.astype(dtype)
            if uses * (m + n) < m * n:
                return Outer(left, right)
            return columns(Outer(left[None], right[None]))[0]
        return None if gradient is None else factor * jnp.ravel(gradient).astype(dtype)

    def row(index: jax.Array) -> list[Block]:
        picked = jax.nn.one_hot(index, residuals.size, dtype=residuals.dtype)
        gradients = with_outer_products(lambda c: jax.tree.leaves(pull_back(c)), picked)
        return [compact(gradient) for gradient in gradients]

    at_once = _directions_at_once(term, params, example)
    return jax.lax.map(row, jnp.arange(residuals.size), batch_size=at_once)


def _directions_at_once(term: Term, params: PyTree, example: PyTree) -> int:
    if (width := term.width(params)) <= _DIRECTIONS_AT_ONCE:
        return _DIRECTIONS_AT_ONCE
    entries = max(_ENTRIES_AT_ONCE, width * optax.tree.size(params) // 4)
    fitting = entries // largest_array(term.example_residuals, params, example)
    return min(max(1, fitting), _DIRECTIONS_AT_ONCE)


def _joined(parts: list[jax.Array]) -> jax.Array:
    # One gather for each term. To keep the whole split evenly would take many exchanges.
    return jnp.concatenate(replicated(parts) if len(parts) > 1 else parts)


def _slope_from_rows(term: Term, params: PyTree, tangent: PyTree) -> jax.Array:
    """The term's unscaled `J tangent`, by reverse mode alone."""

    def of_example(item: tuple[PyTree, jax.Array]) -> jax.Array:
        blocks = jacobian_blocks(term, "reverse", params, *jax.tree.map(lambda x: x[None], item))
        return multiply(blocks, tangent, term.width(params))

    items = (term.examples, jnp.ones(term.count, working_dtype(params)))
    return map_in_chunks(of_example, items, term.count, 1024).ravel()
