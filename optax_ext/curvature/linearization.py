"""The residuals at given weights, and products with their Jacobian."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree
from optax_ext.curvature.jaxprs import has_forward_mode, has_reverse_mode
from optax_ext.curvature.rows import Block, Mode, jacobian_blocks, multiply
from optax_ext.objectives.examples import map_in_chunks
from optax_ext.objectives.term import Term
from optax_ext.sharding import replicated, spread
from optax_ext.vectors import flatten, unflatten, working_dtype

# Without forward mode, the second derivative is a difference of slopes this far along the step.
_DIFFERENCE_STEP = 0.1


class Linearization:
    """All terms as one vector `r`, scaled so that they add `r·r` to the loss, and its Jacobian `J`.

    Vectors in the space of the weights are flat.
    """

    def __init__(self, terms: Sequence[Term], params: PyTree, jacobian: str) -> None:
        self.terms, self.params = terms, params
        self.dtype = working_dtype(params)
        self.weights = flatten(params)
        self.widths = [term.width(params) for term in terms]
        self._has_forward = has_forward_mode(self.residuals_at, params)
        self.modes = [self._mode(jacobian, width) for width in self.widths]
        if self._has_reverse and jacobian != "forward":
            self.residuals, self._pull_back = jax.vjp(self.residuals_at, params)
        else:
            self.residuals, self._pull_back = self.residuals_at(params), self._forward_pull_back

    def residuals_at(self, params: PyTree) -> jax.Array:
        return _joined(
            [
                term.scale(width, self.dtype) * term.residuals(params).ravel().astype(self.dtype)
                for term, width in zip(self.terms, self.widths, strict=True)
            ]
        )

    def moved(self, step: jax.Array) -> PyTree:
        return optax.apply_updates(self.params, unflatten(step, self.params))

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
        return flatten(self._pull_back(vector), self.dtype)

    def push(self, direction: jax.Array, at: PyTree = None) -> jax.Array:
        """`J direction`, with `J` taken at other weights if they are given."""
        return self._slope(unflatten(direction, self.params), self.params if at is None else at)

    def pusher(self) -> Callable[[jax.Array], jax.Array]:
        """`push`, for many directions: it keeps the activations."""
        if not self._has_forward:
            return self.push
        _, slope = jax.linearize(self.residuals_at, self.params)
        return lambda direction: slope(unflatten(direction, self.params))

    def push_twice(self, direction: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The first and the second derivative of the residuals along `direction`."""
        tangent = unflatten(direction, self.params)
        slope_at = functools.partial(self._slope, tangent)
        if self._has_forward:
            return jax.jvp(slope_at, (self.params,), (tangent,))
        # Not reverse over reverse: custom rules often hold solver loops or callbacks, which have
        # no derivatives of their own.
        ahead = optax.tree.add_scale(self.params, _DIFFERENCE_STEP, tangent)
        slope = slope_at(self.params)
        return slope, (slope_at(ahead) - slope) / _DIFFERENCE_STEP

    @functools.cached_property
    def _has_reverse(self) -> bool:
        return has_reverse_mode(self.residuals_at, self.params)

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
            is_forward = not self._has_reverse or (self._has_forward and width > self.weights.size)
        else:
            is_forward = jacobian == "forward"
        return "forward" if is_forward else "reverse"

    def _forward_pull_back(self, vector: jax.Array) -> PyTree:
        return jax.jacfwd(lambda params: self.residuals_at(params) @ vector)(self.params)

    def _slope(self, tangent: PyTree, params: PyTree) -> jax.Array:
        if self._has_forward:
            return jax.jvp(self.residuals_at, (params,), (tangent,))[1]
        return _joined(
            [
                term.scale(width, self.dtype) * _slope_from_rows(term, params, tangent)
                for term, width in zip(self.terms, self.widths, strict=True)
            ]
        )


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
