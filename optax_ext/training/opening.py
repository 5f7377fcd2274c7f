"""Opens a run on many examples with SOAP on mini-batches, and leaves its end to another method.

The mini-batches stay inside a step, which takes about an epoch and then tests the loss on all data.
So the loop sees one method that only descends. No decay has to know how long the run will be, as
the gradients are taken near a long average of the weights, and that average is the result (Defazio
et al., The road less scheduled, 2024).
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree
from optax_ext.curvature.derivatives import value_and_grad
from optax_ext.first_order.rule import widened
from optax_ext.first_order.soap import scale_by_soap
from optax_ext.link import Declaration, Inputs, Link, as_method, declaration
from optax_ext.objectives.objective import BoundLoss
from optax_ext.sizes import sizes

_LEAST_BATCHES = 32  # In one step.
_RATE = 0.08  # Over the root of the layers' width.
_WARM_UP = 30  # Batches.
_RECENCY = 10  # The average weighs batch t by about this power of t.
# Gradients are taken this far from the leading weights to their mean, and half as far after so many
# batches. Early on the mean lags too much, and the two would swing.
_TOWARDS_MEAN, _HALFWAY = 0.97, 50
# An attempt ends once this share of its steps, and at least so many, have not gained 1%.
_GAIN, _WAIT, _LEAST_WAIT = 0.01, 0.25, 4
_ATTEMPTS, _RATE_CUT = 3, 0.1

# More momentum would swing against the average. An `eps` would depend on the loss's units.
_SOAP = scale_by_soap(b1=0.8, eps=0.0, precondition_frequency=20)


def after_soap(finisher: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """For `minimize` alone. `finisher` is a line-search method."""
    return _Opened(as_method(finisher)).transformation()


class Attempt(NamedTuple):
    """SOAP at one rate. Its weights count from the run's, which a user may have changed."""

    lead: PyTree
    mean: PyTree
    soap: Any
    steps: jax.Array
    mark: jax.Array  # The loss at its last gain.
    waited: jax.Array  # Steps since then.


class OpenedState(NamedTuple):
    attempt: Attempt
    ended_attempts: jax.Array
    draws: jax.Array  # Numbers the random keys.
    value: jax.Array
    is_finishing: jax.Array  # Whether the last step was the finisher's.
    finisher: Any


@declaration.register
def _(state: OpenedState) -> Declaration:
    declared = declaration(state.finisher)
    return declared._replace(accepted=~state.is_finishing | jnp.asarray(declared.accepted))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Opened(Link):
    needs_residuals = True  # Only an objective says that it is a mean over examples.
    needs_gradient = False
    finisher: Any
    is_opening: bool | None = jax.tree.static(default=None)  # None holds both stages.

    def stage(self, state: OpenedState) -> "_Opened":
        return dataclasses.replace(self, is_opening=int(state.ended_attempts) < _ATTEMPTS)

    def covers(self, state: OpenedState) -> Any:
        return not self.is_opening or state.ended_attempts < _ATTEMPTS

    def start(self, params: PyTree) -> OpenedState:
        zero, finisher = jnp.int32(0), self.finisher.start(params)
        value, _ = self.finisher.evaluation(finisher, params)
        return OpenedState(_fresh(params, value), zero, zero, value, jnp.bool(False), finisher)

    def evaluation(self, state: OpenedState, params: PyTree) -> tuple[jax.Array, None]:
        return state.value, None

    def apply(self, inputs: Inputs, state: OpenedState) -> tuple[PyTree, OpenedState]:
        def opening() -> tuple[PyTree, OpenedState]:
            return optax.tree.cast_like(_opening(inputs, state), (inputs.params, state))

        def finishing() -> tuple[PyTree, OpenedState]:
            value, stored = self.finisher.evaluation(state.finisher, inputs.params)
            # A run that starts from an earlier state may have other weights or data.
            grad = jax.lax.cond(
                state.is_finishing & (value == inputs.value),
                lambda: stored,
                lambda: value_and_grad(inputs.loss, inputs.params)[1],
            )
            known = dataclasses.replace(inputs, shaped=None, grad=grad)
            updates, finisher = self.finisher.apply(known, state.finisher)
            value, _ = self.finisher.evaluation(finisher, inputs.params)
            new = state._replace(value=value, is_finishing=jnp.bool(True), finisher=finisher)
            return optax.tree.cast_like((updates, new), (inputs.params, state))

        if self.is_opening is None:
            return jax.lax.cond(state.ended_attempts < _ATTEMPTS, opening, finishing)
        return opening() if self.is_opening else finishing()


def _fresh(params: PyTree, value: jax.Array) -> Attempt:
    zeros, zero = optax.tree.zeros_like(widened(params)), jnp.int32(0)
    return Attempt(zeros, zeros, _SOAP.init(params), zero, jnp.zeros_like(value), zero)


def _opening(inputs: Inputs, state: OpenedState) -> tuple[PyTree, OpenedState]:
    """Moves to the mean of the weights, if that has a lower loss."""
    params, last = inputs.params, state.attempt
    rate = _first_rate(params) * _RATE_CUT**state.ended_attempts
    attempt = _after_batches(inputs.loss, params, last, rate, jax.random.key(state.draws))
    value = inputs.loss(optax.apply_updates(params, attempt.mean))
    is_lower = value < inputs.value
    updates = optax.tree.where(is_lower, attempt.mean, optax.tree.zeros_like(attempt.mean))

    mark = jnp.where(last.steps == 0, inputs.value, last.mark)
    has_gained = value + _GAIN * jnp.abs(value) < mark
    attempt = attempt._replace(
        lead=optax.tree.sub(attempt.lead, updates),
        mean=optax.tree.sub(attempt.mean, updates),
        steps=last.steps + 1,
        mark=jnp.where(has_gained, value, mark),
        waited=jnp.where(has_gained, 0, last.waited + 1),
    )
    has_ended = attempt.waited >= jnp.maximum(_LEAST_WAIT, _WAIT * attempt.steps)
    has_ended |= ~jnp.isfinite(value)
    return updates, state._replace(
        attempt=jax.lax.cond(has_ended, lambda: _fresh(params, attempt.mark), lambda: attempt),
        ended_attempts=state.ended_attempts + has_ended,
        draws=state.draws + 1,
        value=jnp.where(is_lower, value, inputs.value),
    )


def _first_rate(params: PyTree) -> float:
    return _RATE / max(leaf.size for leaf in jax.tree.leaves(params)) ** 0.25


def _after_batches(
    loss: BoundLoss, params: PyTree, attempt: Attempt, rate: jax.Array, key: jax.Array
) -> Attempt:
    counts = set(map(len, jax.tree.leaves(loss.batch)))  # Terms may have sets of different sizes.
    size = sizes().mini_batch
    batches = max(_LEAST_BATCHES, math.ceil(max(counts) / size))
    bits = jax.random.bits(key, (batches, size), jnp.uint32)  # `randint` compiles far longer.
    rows = {count: bits % count for count in counts if count > size}

    # Targets in large units need large weights, which steps of one size would take long to reach.
    scales = jax.tree.map(lambda w: jnp.fmax(1, jnp.sqrt(jnp.mean(w**2))), widened(params))

    def step(attempt: Attempt, rows: dict[int, jax.Array]) -> tuple[Attempt, None]:
        batch = jax.tree.map(lambda x: x[rows[len(x)]] if len(x) in rows else x, loss.batch)
        taken = attempt.soap.steps
        towards_mean = _TOWARDS_MEAN * taken / (taken + _HALFWAY)
        offset = optax.incremental_update(attempt.mean, attempt.lead, towards_mean)
        _, grad = value_and_grad(
            dataclasses.replace(loss, batch=batch), optax.apply_updates(params, offset)
        )
        direction, soap = _SOAP.update(grad, attempt.soap)
        warmth = jnp.minimum(soap.steps / _WARM_UP, 1)
        lead = optax.tree.add_scale(attempt.lead, -rate * warmth, optax.tree.mul(scales, direction))
        share = (_RECENCY + 1) / (_RECENCY + soap.steps)
        mean = optax.incremental_update(lead, attempt.mean, share)
        new = attempt._replace(lead=lead, mean=mean, soap=soap)
        return optax.tree.cast_like(new, attempt), None

    return jax.lax.scan(step, attempt, rows)[0]
