"""All that stays the same during a run."""

import dataclasses
from typing import Any

import jax
import optax
from jax.tree_util import Partial

from optax_ext.checks import PyTree
from optax_ext.curvature.derivatives import value_and_grad
from optax_ext.objectives.plain import Objective, without_penalty
from optax_ext.training.sampling import Sampler


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """The arguments of `minimize`, as a pytree: new numbers or data compile nothing."""

    loss: Objective
    optimizer: optax.GradientTransformation
    batch: PyTree
    context: PyTree
    sampler: Sampler | None
    validation: PyTree
    monitor: Partial | None
    max_steps: Any
    target: Any
    tolerance: Any
    patience: Any  # Zero leaves it to the method.

    def value(self, params: PyTree) -> jax.Array:
        return self.loss(params, self.batch, self.context)

    def value_and_grad(self, params: PyTree, batch: PyTree) -> tuple[jax.Array, PyTree]:
        return value_and_grad(lambda params: self.loss(params, batch, self.context), params)

    def score(self, params: PyTree) -> jax.Array:
        return without_penalty(self.loss)(params, self.validation, self.context)

    def observe(self, params: PyTree) -> PyTree:
        return (
            None if self.monitor is None else jax.tree.map(jax.numpy.asarray, self.monitor(params))
        )

    def step(
        self, params: PyTree, state: PyTree, value: jax.Array, grad: PyTree, batch: PyTree
    ) -> tuple[PyTree, PyTree]:
        data = {"batch": batch, "context": self.context}
        updates, new_state = optax.with_extra_args_support(self.optimizer).update(
            grad,
            state,
            params,
            value=value,
            grad=grad,
            value_fn=self.loss,
            **{name: given for name, given in data.items() if given is not None},
        )
        # Some of Optax's rules widen their state's types, which a compiled loop cannot carry.
        return optax.apply_updates(params, updates), optax.tree.cast_like(new_state, state)
