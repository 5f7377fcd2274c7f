"""All that stays the same during a run, and the training step."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext.box import Box
from optax_ext.checks import PyTree
from optax_ext.compiling import Traced, traced
from optax_ext.curvature.derivatives import value_and_grad
from optax_ext.link import Inputs, Link, Method
from optax_ext.objectives.objective import BoundLoss, Objective
from optax_ext.training.sampling import Sampler


class Step(NamedTuple):
    params: PyTree
    state: PyTree
    evaluation: tuple[jax.Array, PyTree] | None  # At `params`, if the method vouches for one.


def training_step(
    method: Method,
    loss: Callable[..., jax.Array],
    params: PyTree,
    state: PyTree,
    value: jax.Array,
    grad: PyTree,
    batch: PyTree = None,
    context: PyTree = None,
) -> Step:
    """The step that users write, for any optimizer."""
    data = {name: x for name, x in [("batch", batch), ("context", context)] if x is not None}
    updates, new = method.update(grad, state, params, value=value, grad=grad, value_fn=loss, **data)
    return _applied(method, params, updates, new, like=state)


def _applied(method: Method, params: PyTree, updates: PyTree, state: PyTree, like: PyTree) -> Step:
    # Some of Optax's rules widen their state's types, which a compiled loop cannot carry.
    params, state = optax.apply_updates(params, updates), optax.tree.cast_like(state, like)
    return Step(params, state, method.evaluation(state, params))


class TracedMethod(NamedTuple):
    """An optimizer of which only a trace tells what it computes."""

    start: Traced
    step: Traced


def traced_method(
    method: Method, loss: Objective, params: PyTree, value: Any, batch: PyTree, context: PyTree
) -> TracedMethod:
    start = traced(method.init, (params,))
    arguments = params, start.result_types(params), value, params, batch, context
    try:
        return TracedMethod(
            start, traced(functools.partial(training_step, method, loss), arguments)
        )
    except (AttributeError, TypeError, ValueError) as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(
            f"The optimizer's `update` failed: {error}\n`minimize` calls it as "
            "`update(grad, state, params, value=value, grad=grad, value_fn=loss)`. An optimizer "
            "that needs more, such as `obj_fn`, `grad_fn` or `optax.LookaheadParams`, needs a "
            "training loop of your own."
        ) from error


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """The arguments of `minimize`, with every function traced: new numbers compile nothing."""

    loss: Objective
    method: Link | TracedMethod
    batch: PyTree
    context: PyTree
    sampler: Sampler | None
    validation: PyTree
    monitor: Traced | None
    max_steps: Any
    target: Any
    tolerance: Any  # None stands for zero.
    patience: Any  # None leaves it to the method.
    box: Box | None = None  # The bounds that the method keeps.

    @property
    def needs_gradient(self) -> bool:
        return not isinstance(self.method, Link) or self.method.needs_gradient

    def stage(self, state: PyTree) -> "Problem":
        if not isinstance(self.method, Link):
            return self
        return dataclasses.replace(self, method=self.method.stage(state))

    def covers(self, state: PyTree) -> Any:
        return not isinstance(self.method, Link) or self.method.covers(state)

    def bound(self, batch: PyTree) -> BoundLoss:
        return BoundLoss(self.loss, batch, self.context, box=self.box)

    def value(self, params: PyTree) -> jax.Array:
        return self.bound(self.batch)(params)

    def evaluate(self, params: PyTree, batch: PyTree) -> tuple[jax.Array, PyTree]:
        """The loss, and its gradient if the method needs that."""
        loss = self.bound(batch)
        return value_and_grad(loss, params) if self.needs_gradient else (loss(params), None)

    def score(self, params: PyTree) -> jax.Array:
        return self.loss.fit(params, self.validation, self.context)

    def observe(self, params: PyTree) -> PyTree:
        return None if self.monitor is None else jax.tree.map(jnp.asarray, self.monitor(params))

    def step(
        self, params: PyTree, state: PyTree, value: jax.Array, grad: PyTree, batch: PyTree
    ) -> Step:
        if not isinstance(self.method, Link):
            return self.method.step(params, state, value, grad, batch, self.context)
        inputs = Inputs(None, params, value, grad, self.bound(batch))
        return _applied(self.method, params, *self.method.apply(inputs, state), like=state)
