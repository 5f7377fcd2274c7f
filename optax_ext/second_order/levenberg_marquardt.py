"""The Levenberg-Marquardt method."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree, Scalar, check_positive, checked_count
from optax_ext.curvature.model import Model
from optax_ext.curvature.solver import CG_STEPS, Jacobian, Scaling, checked_solver
from optax_ext.curvature.system import RightHandSide
from optax_ext.link import Inputs
from optax_ext.second_order.damping import Damping, Outcome, damping_limits
from optax_ext.second_order.geodesic import bent_step
from optax_ext.second_order.modelled import Modelled
from optax_ext.vectors import all_finite, unflatten, working_dtype


class LevenbergMarquardtState(NamedTuple):
    """The damping for the next step, and a record of the last one."""

    damping: jax.Array  # μ, or zero before the first step.
    accepted: jax.Array  # False if the weights were left as they were.
    gain_ratio: jax.Array  # Actual over predicted decrease, or zero if not accepted.
    evaluations: jax.Array  # Trials: each is one factorisation and one evaluation of the loss.


def levenberg_marquardt(
    initial_damping: Scalar = 1e-3,
    *,
    geodesic: bool = True,
    corrections: int | None = None,
    scaling: Scaling = "identity",
    jacobian: Jacobian = "auto",
    max_size: int | None = None,
    cg_steps: int = CG_STEPS,
) -> optax.GradientTransformationExtraArgs:
    """Levenberg-Marquardt: `Δ = −(JᵀJ + μ I)⁻¹ Jᵀr` for residuals `r` with Jacobian `J`.

    A step that does not lower the loss is retried with more damping μ on the same `J`, and if no
    damping helps, the update is zero. μ follows the ratio of actual to predicted decrease.

    `update` needs `params`, and `value_fn`, from `least_squares` or `supervised`; `batch` and
    `context` go to it. The incoming updates take the place of the gradient, and a leaf where they
    are all zero does not move. The result is the whole step: chain no learning rate after it.

    Args:
        initial_damping: The first μ, as a share of the trace of `JᵀJ`.
        geodesic: Whether to bend each step by the residuals' second derivative along it.
        corrections: How many more times a bent step that falls short of its predicted decrease may
            be corrected by the residuals at its end. Each costs about one gradient. They pay for
            a network that is fitted to many digits.
        scaling: `"marquardt"` damps with the diagonal of `JᵀJ` in place of `I`, which makes the
            steps independent of each weight's units. Its matrix is always weights × weights.
        jacobian: The mode of differentiation. `"auto"` takes forward mode where one example has
            more residuals than there are weights, or the model has no other.
        max_size: The side of the largest matrix to factorise; 16,384 by default. Past it, the
            system is solved by preconditioned conjugate gradients.
        cg_steps: How many of their iterations come before a solve may end for slow progress.

    Example:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> loss = ox.least_squares(lambda w: (10 * (w[1] - w[0] ** 2), 1 - w[0]))
        >>> result = ox.minimize(loss, jnp.array([-1.2, 1.0]), ox.levenberg_marquardt())
        >>> print(result.params.round(4))
        [1. 1.]

    References:
        Marquardt, An algorithm for least-squares estimation of nonlinear parameters, 1963.
        Nielsen, Damping parameter in Marquardt's method, 1999.
        Transtrum and Sethna, Improvements to the Levenberg-Marquardt algorithm for nonlinear
        least-squares minimization, 2012.
    """
    check_positive("initial_damping", initial_damping)
    if corrections is not None:
        corrections = checked_count("corrections", corrections, least=0)
        if not geodesic:
            raise ValueError("`corrections` refine a geodesic step. Leave `geodesic=False` out.")
    solver = checked_solver(scaling, jacobian, max_size, cg_steps)
    return LevenbergMarquardt(solver, initial_damping, corrections, geodesic).transformation()


class _Search(NamedTuple):
    step: jax.Array
    outcome: Outcome
    damping: Damping
    trials: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LevenbergMarquardt(Modelled):
    initial_damping: Scalar
    corrections: int | None
    geodesic: bool = jax.tree.static()

    def start(self, params: PyTree) -> LevenbergMarquardtState:
        dtype = working_dtype(params)
        return LevenbergMarquardtState(
            damping=jnp.zeros((), dtype),
            accepted=jnp.ones((), bool),
            gain_ratio=jnp.zeros((), dtype),
            evaluations=jnp.zeros((), jnp.int32),
        )

    @jax.default_matmul_precision("highest")
    def apply(
        self, inputs: Inputs, state: LevenbergMarquardtState
    ) -> tuple[PyTree, LevenbergMarquardtState]:
        model = self.model(inputs, inputs.loss.function.l2)
        rhs = model.right_hand_side(inputs.updates, inputs.is_gradient)
        step, state = self.search(model, rhs, state.damping)
        return unflatten(step, inputs.params), state

    def search(
        self, model: Model, rhs: RightHandSide, last_damping: jax.Array
    ) -> tuple[jax.Array, LevenbergMarquardtState]:
        """Changes the damping until a step lowers the loss."""
        system, zero = model.system, jnp.zeros((), model.linear.dtype)
        # Marquardt's damping is a share of the diagonal, and so has no units.
        scale = model.curvature_scale(rhs) if self.solver.scaling == "identity" else zero + 1
        limits = damping_limits(system.diagonal, scale)
        first = jnp.asarray(self.initial_damping, zero.dtype) * scale
        start = Damping.starting_at(
            jnp.clip(jnp.where(last_damping > 0, last_damping, first), *limits)
        )
        is_finite = all_finite((system.trace, rhs))

        def retry(search: _Search) -> _Search:
            step, outcome = self._try(model, rhs, search.damping.value)
            return _Search(step, outcome, search.damping.after(outcome, *limits), search.trials + 1)

        untried = _Search(
            jnp.zeros_like(model.linear.weights),
            Outcome(jnp.zeros((), bool), zero, jnp.zeros((), bool)),
            start._replace(is_open=is_finite),
            jnp.int32(0),
        )
        step, outcome, damping, trials = jax.lax.while_loop(
            lambda s: s.damping.is_open, retry, untried
        )
        # After a failure the next search starts afresh from the floor, so that the two cover every
        # damping. A bad batch says nothing about the damping.
        after_failure = jnp.where(is_finite, limits[0], last_damping)
        return jnp.where(outcome.accepted, step, 0), LevenbergMarquardtState(
            damping=jnp.where(outcome.accepted, damping.value, after_failure),
            accepted=outcome.accepted,
            gain_ratio=jnp.where(outcome.accepted, outcome.gain_ratio, 0),
            evaluations=trials,
        )

    def _try(
        self, model: Model, rhs: RightHandSide, damping: jax.Array
    ) -> tuple[jax.Array, Outcome]:
        solve = model.system.factorise(damping)
        velocity = -solve(rhs)
        if self.geodesic:
            step, assessment = bent_step(model, solve, velocity, self.corrections)
        else:
            step, assessment = (
                velocity,
                model.assess(velocity, velocity, model.linear.push(velocity)),
            )
        predicted, actual, is_too_short = assessment
        accepted = (predicted > 0) & (actual > 0)
        return step, Outcome(accepted, jnp.nan_to_num(actual / predicted), is_too_short)
