"""L-BFGS in the coordinates in which a Kronecker estimate of the curvature is the identity."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext.checks import PyTree
from optax_ext.curvature.jacobian import linearized
from optax_ext.curvature.kronecker import Axes, Estimate, identity_estimate, kronecker_estimate
from optax_ext.link import Inputs
from optax_ext.second_order.direction import Direction, Move
from optax_ext.second_order.lbfgs import LBFGS, LBFGSMemory
from optax_ext.vectors import all_finite

_PAIRS, _STEPS_PER_ESTIMATE = 16, 20
_SAMPLE = 1024  # Examples of each term.
_MAX_SIDE = 1024
_DAMPING = 3e-3  # With less, long steps saturate units on noisy data.


def scale_by_kronecker_lbfgs() -> optax.GradientTransformationExtraArgs:
    """`scale_by_lbfgs` from an estimate of `(JᵀJ)⁻¹`, in place of the identity.

    Each leaf is rotated to the principal axes of its gradients, on both sides, and `JᵀJ` is taken
    to be diagonal there. Every 20 steps, that is estimated anew from 1,024 examples, and the pairs
    are dropped. A side longer than 1,024 is not rotated.

    `update` needs `params`, and `value_fn` from `least_squares` or `supervised`. The direction
    needs a search that finds its own first trial.

    References:
        George et al., Fast approximate natural gradient descent in a Kronecker-factored eigenbasis,
        2018.
    """
    return _KroneckerLBFGS().transformation()


class KroneckerMemory(NamedTuple):
    axes: list[Axes]
    stiffness: jax.Array  # The root of the damped curvature along each axis.
    steps_left: jax.Array  # Until the next estimate.
    pairs: LBFGSMemory


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _KroneckerLBFGS(Direction):
    needs_residuals = True
    _inner: ClassVar[LBFGS] = LBFGS(tuned_start=True, size=_PAIRS)

    def empty_memory(self, params: PyTree) -> KroneckerMemory:
        _, axes, ones = identity_estimate(params, _MAX_SIDE)
        return KroneckerMemory(axes, ones, jnp.int32(0), self._inner.empty_memory(params))

    @jax.default_matmul_precision("highest")
    def direction(self, move: Move, memory: KroneckerMemory) -> tuple[jax.Array, KroneckerMemory]:
        shapes = identity_estimate(move.inputs.params, 0).shapes

        def renewed(old: KroneckerMemory) -> KroneckerMemory:
            axes, scales = _estimated(move.inputs, shapes)
            is_usable = all_finite((axes, scales, 1 / scales))
            axes, scales = optax.tree.where(is_usable, (axes, scales), (old.axes, old.stiffness))
            steps = jnp.where(is_usable, jnp.int32(_STEPS_PER_ESTIMATE), 1)
            return KroneckerMemory(axes, scales, steps, old.pairs.kept_if(~is_usable))

        # Not `changed_if`: XLA would move the estimate out of its loop, and make one at every step.
        memory = jax.lax.cond(memory.steps_left == 0, renewed, lambda old: old, memory)
        frame, scales = Estimate(shapes, memory.axes, memory.stiffness), memory.stiffness
        updates, grad, y = (frame.inward(x) / scales for x in (move.updates, move.grad, move.y))
        rotated = move._replace(updates=updates, grad=grad, s=frame.inward(move.s) * scales, y=y)
        direction, pairs = self._inner.direction(rotated, memory.pairs)
        memory = memory._replace(steps_left=memory.steps_left - 1, pairs=pairs)
        return frame.outward(direction / scales), memory


def _estimated(inputs: Inputs, shapes: list[tuple[int, int]]) -> tuple[list[Axes], jax.Array]:
    loss = dataclasses.replace(inputs.loss, batch=jax.tree.map(_sample, inputs.loss.batch))
    _, axes, diagonal = kronecker_estimate(linearized(loss, inputs.params), _MAX_SIDE, shapes)
    typical = jnp.mean(diagonal)
    # It falls with the loss, so that weak directions come in as the strong ones are fitted.
    damping = _DAMPING * jnp.sqrt(jnp.abs(inputs.value) / typical)
    l2 = 0.0 if loss.objective.l2 is None else loss.objective.l2
    return axes, jnp.sqrt((diagonal + l2) / typical + damping).astype(diagonal.dtype)


def _sample(rows: jax.Array) -> jax.Array:
    # Not every k-th row, which on a grid may be a single line.
    picks = np.random.default_rng(0).choice(len(rows), min(len(rows), _SAMPLE), replace=False)
    return rows[np.sort(picks)]
