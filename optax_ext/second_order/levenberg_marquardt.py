"""The Levenberg-Marquardt method."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree, Scalar, check_positive, checked_count
from optax_ext.curvature.model import Assessment, Model
from optax_ext.curvature.systems import (
    CG_STEPS,
    Jacobian,
    RightHandSide,
    Scaling,
    Solve,
    Solver,
    System,
    checked_solver,
)
from optax_ext.link import Declaration, Inputs, Link, declaration
from optax_ext.vectors import all_finite, flatten, norm, unflatten, working_dtype

# Nielsen doubles the growth without end, which can leap over every damping that would work.
_MAX_FACTOR = 64
# Half of the geodesic acceleration may be this share of the velocity, or it is past the reach of
# the series that it comes from (Transtrum and Sethna). Corrections measure, and so reach further.
_MAX_ACCELERATION, _MAX_CORRECTED_ACCELERATION = 0.375, 1.0
_GOOD_GAIN_RATIO = 0.95


class LevenbergMarquardtState(NamedTuple):
    """The damping for the next step, and a record of the last one."""

    damping: jax.Array  # μ, or zero before the first step.
    accepted: jax.Array  # False if the weights were left as they were.
    gain_ratio: jax.Array  # Actual over predicted decrease, or zero if not accepted.
    evaluations: jax.Array  # Trials: each is one factorisation and one evaluation of the loss.


@declaration.register
def _(state: LevenbergMarquardtState) -> Declaration:
    return Declaration(patience=6, accepted=state.accepted)


def levenberg_marquardt(
    initial_damping: Scalar = 1e-3,
    *,
    geodesic: bool = True,
    corrections: int | None = None,
    scaling: Scaling = "identity",
    jacobian: Jacobian = "auto",
    max_size: int | None = None,
    cg_steps: int = CG_STEPS,
    sketch: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Levenberg-Marquardt: `Δ = −(JᵀJ + μ I)⁻¹ Jᵀr` for residuals `r` with Jacobian `J`.

    A step that does not lower the loss is retried with more damping μ on the same `J`, and if no
    damping helps, the update is zero. μ follows the ratio of actual to predicted decrease.

    `update` needs `params`, and `value_fn`, from `least_squares` or `supervised`; `batch` and
    `context` go to it. The incoming updates take the place of the gradient, and a leaf where they
    are all zero does not move. The result is the whole step: chain no learning rate after it.

    Args:
        initial_damping: The first μ, as a share of the trace of `JᵀJ`.
        geodesic: Whether to add geodesic acceleration, from the residuals' second derivative
            along the step.
        corrections: How many more times such a step that falls short of its predicted decrease may
            be corrected by the residuals at its end. Each costs about one gradient. They pay for
            a network that is fitted to many digits.
        scaling: `"marquardt"` damps with the diagonal of `JᵀJ` in place of `I`, which makes the
            steps independent of each weight's units. Its matrix is always weights × weights.
        jacobian: The mode of differentiation. `"auto"` takes forward mode where one example has
            more residuals than there are weights, or the model has no other.
        max_size: The side of the largest matrix to factorise; 16,384 by default. Past it, the
            system is solved by preconditioned conjugate gradients.
        cg_steps: How many of their iterations come before a solve may end for slow progress.
        sketch: Estimates `JᵀJ` from this many random sums of each term's residuals, so that it
            costs the same for any number of examples. Take 1.25 times the number of weights. The
            gradient and the descent test stay exact. Pass `geodesic=False` too, as that needs
            exact solves to pay.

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
    solver = checked_solver(scaling, jacobian, max_size, cg_steps, sketch)
    solver = dataclasses.replace(solver, solves_often=bool(corrections))
    return LevenbergMarquardt(solver, initial_damping, corrections, geodesic).transformation()


class Outcome(NamedTuple):
    accepted: jax.Array
    gain_ratio: jax.Array  # Actual over predicted decrease.
    is_too_short: jax.Array  # The step is lost in rounding.


class Damping(NamedTuple):
    """A search for a damping that works."""

    value: jax.Array
    growth: jax.Array  # The factor for the next rejection.
    is_open: jax.Array  # Whether `value` is to be tried.

    @staticmethod
    def starting_at(value: jax.Array) -> "Damping":
        return Damping(value, jnp.full_like(value, 2), jnp.ones((), bool))

    def after(self, outcome: Outcome, floor: jax.Array, ceiling: jax.Array) -> "Damping":
        """Nielsen's (1999) rule, and one addition: a step that is too short gets less damping.

        Otherwise a weight on a much larger scale than the rest would never move. The search ends
        at a limit, or when rejections have made the step too short.
        """
        if_accepted = jnp.maximum(1 / 3, 1 - (2 * outcome.gain_ratio - 1) ** 3)
        if_not = jnp.where(outcome.is_too_short, 1 / _MAX_FACTOR, self.growth)
        can_lower = (self.growth == 2) & (self.value > floor)
        can_retry = jnp.where(outcome.is_too_short, can_lower, self.value < ceiling)
        growth = jnp.minimum(2 * self.growth, _MAX_FACTOR)
        return Damping(
            jnp.clip(self.value * jnp.where(outcome.accepted, if_accepted, if_not), floor, ceiling),
            jnp.where(outcome.is_too_short, self.growth, growth),
            ~outcome.accepted & can_retry,
        )


def _damping_limits(system: System, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Less damping than the first changes no step, and with the second no step changes the loss."""
    diagonal, info = system.diagonal, jnp.finfo(system.diagonal.dtype)
    least = jnp.min(diagonal, where=diagonal > 0, initial=jnp.max(diagonal))
    floor = jnp.maximum(least * (info.eps if system.has_squares else info.eps**2), info.tiny)
    ceiling = jnp.maximum(jnp.sum(diagonal), scale) / info.eps**2
    return floor, jnp.clip(ceiling, floor, info.max / _MAX_FACTOR)


class _Search(NamedTuple):
    step: jax.Array
    outcome: Outcome
    damping: Damping
    trials: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LevenbergMarquardt(Link):
    needs_residuals, needs_gradient = True, False
    is_plain_levenberg_marquardt = True
    solver: Solver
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
        model, rhs = damped_problem(inputs, self.solver, inputs.loss.objective.l2, is_exacting=True)
        step, state = self.search(model, rhs, state.damping)
        return unflatten(step, inputs.params), state

    def search(
        self, model: Model, rhs: RightHandSide, last_damping: jax.Array
    ) -> tuple[jax.Array, LevenbergMarquardtState]:
        """Changes the damping until a step lowers the loss."""
        system, zero = model.system, jnp.zeros((), model.linear.dtype)
        # Marquardt's damping is a share of the diagonal, and so has no units.
        scale = model.curvature_scale(rhs) if self.solver.scaling == "identity" else zero + 1
        limits = _damping_limits(system, scale)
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
        velocity, solve = model.solved(rhs, damping)
        if self.geodesic:
            step, assessment = _geodesic_step(model, solve, velocity, self.corrections)
        else:
            step = model.in_box(velocity)
            assessment = model.assess(step, velocity, model.linear.push(velocity))
        predicted, actual, is_too_short = assessment
        accepted = (predicted > 0) & (actual > 0)
        return step, Outcome(accepted, jnp.nan_to_num(actual / predicted), is_too_short)


def damped_problem(
    inputs: Inputs,
    solver: Solver,
    l2: Scalar | None,
    added_l2: Scalar | None = None,
    is_exacting: bool = False,
) -> tuple[Model, RightHandSide]:
    """The model, and what to solve for. `added_l2` is the part of `l2` that the loss lacks."""
    model = Model(inputs.loss, inputs.params, solver, inputs.free_leaves(), l2, is_exacting)
    dtype = model.linear.dtype

    def with_penalty(tree: PyTree) -> jax.Array | None:
        added = 0 if added_l2 is None else (2 * added_l2 * model.free_weights).astype(dtype)
        return None if tree is None else flatten(tree, dtype) + added

    return model, model.right_hand_side(with_penalty(inputs.shaped), with_penalty(inputs.grad))


class _Correction(NamedTuple):
    step: jax.Array  # The best so far.
    assessment: Assessment
    departure: jax.Array  # Of the residuals at `step` from the line.
    tries: jax.Array
    is_open: jax.Array


def _geodesic_step(
    model: Model, solve: Solve, velocity: jax.Array, corrections: int | None
) -> tuple[jax.Array, Assessment]:
    """Adds geodesic acceleration, so that the residuals, and not the weights, move along a line.

    Their departure from it is first taken from their second derivative, and then measured.
    """
    linear, units = model.linear, jnp.sqrt(model.system.metric)
    slope, second_derivative = linear.push_twice(velocity)
    # A power of zero has a slope, but its second derivative comes out as 0 · ∞.
    second_derivative = jnp.where(jnp.isnan(second_derivative), 0, second_derivative)
    share = _MAX_ACCELERATION if corrections is None else _MAX_CORRECTED_ACCELERATION
    reach = share * norm(units * velocity)

    def tried(step: jax.Array, departure: jax.Array) -> tuple[jax.Array, Assessment]:
        step = model.in_box(step - solve(RightHandSide(departure)))
        assessment = model.assess(step, velocity, slope)
        is_safe = norm(units * (step - velocity)) <= reach
        return step, assessment._replace(actual=jnp.where(is_safe, assessment.actual, -jnp.inf))

    if corrections is None:
        return tried(velocity, second_derivative / 2)

    def correct(best: _Correction) -> _Correction:
        step, new = tried(best.step, best.departure)
        is_better = new.actual > best.assessment.actual
        is_short_of_model = (new.actual < _GOOD_GAIN_RATIO * new.predicted) & ~new.is_too_short
        return _Correction(
            step=jnp.where(is_better, step, best.step),
            assessment=new._replace(actual=jnp.fmax(new.actual, best.assessment.actual)),
            departure=linear.residuals_at(linear.moved(step)) - linear.residuals - slope,
            tries=best.tries + 1,
            is_open=is_better & is_short_of_model & (best.tries < corrections),
        )

    worst, yes = jnp.full((), -jnp.inf, linear.dtype), jnp.ones((), bool)
    start = _Correction(
        velocity, Assessment(worst, worst, yes), second_derivative / 2, jnp.int32(0), yes
    )
    end = jax.lax.while_loop(lambda best: best.is_open, correct, start)
    return end.step, end.assessment
