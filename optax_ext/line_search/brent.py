"""A line search that needs values only: bracketing, then Brent's sectioning."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import PyTree, Scalar, check_range, checked_count
from optax_ext.line_search.line import LineSearchState, Search, initial_state
from optax_ext.link import Inputs
from optax_ext.vectors import all_finite, divide, flatten, norm, stepped, unflatten

_GOLDEN = (3 - 5**0.5) / 2
_STRIDE = 1 / _GOLDEN  # Leaves the middle of a bracket at its golden section.


def scale_by_brent_linesearch(
    tolerance: Scalar | None = None, max_evaluations: int = 60
) -> optax.GradientTransformationExtraArgs:
    """Scales the updates to a minimum of the loss along them, found from values alone.

    It brackets a minimum, on either side of the weights, and cuts the bracket down by golden
    sections and parabolas. If it finds no lower loss, the update is zero. It goes last in a chain,
    after the learning rate, and needs `params` and `value_fn`.

    Args:
        tolerance: The relative accuracy of the step size. The default, the square root of the
            machine epsilon, is the best that values can give.
        max_evaluations: The most evaluations of the loss in one search.

    Example:
        >>> import optax, optax_ext as ox
        >>> optimizer = optax.chain(optax.sgd(1.0), ox.scale_by_brent_linesearch())
        >>> print(f"{ox.minimize(lambda x: (x - 3) ** 2, 0.0, optimizer, max_steps=1).params:.4f}")
        3.0000

    References:
        Brent, Algorithms for Minimization without Derivatives, 1973, chapter 5.
    """
    if tolerance is not None:
        check_range("tolerance", tolerance, 0, 1, "()")
    return _Brent(tolerance, checked_count("max_evaluations", max_evaluations)).transformation()


class _Point(NamedTuple):
    at: jax.Array
    value: jax.Array


class _Bracket(NamedTuple):
    """`best` lies between `near` and `far`; the bracket is closed once `far` is no lower."""

    near: _Point
    best: _Point
    far: _Point
    evaluations: jax.Array


class _Section(NamedTuple):
    low: jax.Array
    high: jax.Array
    best: _Point
    second: _Point
    third: _Point
    last_move: jax.Array
    move_before: jax.Array
    evaluations: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Brent(Search):
    tolerance: Scalar | None
    max_evaluations: int

    def start(self, params: PyTree) -> LineSearchState:
        return initial_state(params, with_grad=False)

    def along(
        self, inputs: Inputs, direction: jax.Array, state: LineSearchState
    ) -> tuple[jax.Array, LineSearchState]:
        params, dtype = inputs.params, state.value.dtype

        def evaluate(at: jax.Array) -> _Point:
            moved = stepped(flatten(params), at * direction, params)
            value = inputs.loss(unflatten(moved, params)).astype(dtype)
            return _Point(at, jnp.where(all_finite((value, moved)), value, jnp.inf))

        value = inputs.loss(params) if inputs.value is None else inputs.value
        origin = _Point(jnp.zeros((), dtype), value.astype(dtype))
        is_searchable = all_finite((origin.value, direction)) & jnp.any(direction != 0)
        limit = jnp.where(is_searchable, self.max_evaluations, 0)
        unit = divide(jnp.ones((), dtype), norm(direction))
        first = jnp.where(state.step_size != 0, jnp.abs(state.step_size), unit)
        tolerance = jnp.finfo(dtype).eps ** 0.5 if self.tolerance is None else self.tolerance
        bracket = _bracket(evaluate, origin, first, limit)
        best, evaluations = _section(evaluate, bracket, jnp.asarray(tolerance, dtype), limit)

        accepted = best.value < origin.value
        return jnp.where(accepted, best.at * direction, 0), state._replace(
            value=jnp.where(jnp.isfinite(best.value), best.value, state.value),
            step_size=best.at,
            accepted=accepted,
            evaluations=evaluations + int(inputs.value is None),
            decrease=jnp.where(accepted, origin.value - best.value, 0),
        )


def _bracket(
    evaluate: Callable[[jax.Array], _Point], origin: _Point, first: jax.Array, limit: jax.Array
) -> _Bracket:
    """Looks ever closer on alternate sides for a lower point, then goes on until the loss rises."""

    def is_open(bracket: _Bracket) -> jax.Array:
        is_closed = (bracket.best.at != 0) & (bracket.far.at != bracket.best.at)
        return ~is_closed & (bracket.evaluations < limit)

    def extend(bracket: _Bracket) -> _Bracket:
        near, best, far, count = bracket
        # A tie before any rise means that the step is too short to show, not too long.
        has_risen = near.value > origin.value
        closer = jnp.where(has_risen, -far.at / _STRIDE, far.at * _STRIDE**4)
        seeking = jnp.where(count == 0, first, closer)
        trial = evaluate(jnp.where(best.at == 0, seeking, best.at * _STRIDE))
        near = optax.tree.where((best.at == 0) & (trial.value > origin.value), trial, near)
        moved_on = _Bracket(best, trial, trial, count + 1)
        return optax.tree.where(
            trial.value < best.value, moved_on, _Bracket(near, best, trial, count + 1)
        )

    return jax.lax.while_loop(is_open, extend, _Bracket(origin, origin, origin, jnp.int32(0)))


def _section(
    evaluate: Callable[[jax.Array], _Point],
    bracket: _Bracket,
    tolerance: jax.Array,
    limit: jax.Array,
) -> tuple[_Point, jax.Array]:
    def is_wide(section: _Section) -> jax.Array:
        at = section.best.at
        reach = jnp.maximum(at - section.low, section.high - at)
        return (reach > 2 * tolerance * jnp.abs(at)) & (section.evaluations < limit)

    def cut(section: _Section) -> _Section:
        best, second, third = section.best, section.second, section.third
        move, move_before = _next_move(section, tolerance * jnp.abs(best.at))
        trial = evaluate(best.at + move)
        is_best = trial.value < best.value
        is_second = is_best | (trial.value <= second.value)
        is_third = is_second | (trial.value <= third.value)
        worse = optax.tree.where(is_best, best, trial)
        best = optax.tree.where(is_best, trial, best)
        return _Section(
            low=jnp.where(worse.at < best.at, worse.at, section.low),
            high=jnp.where(worse.at > best.at, worse.at, section.high),
            best=best,
            second=optax.tree.where(is_second, worse, second),
            third=optax.tree.where(is_second, second, optax.tree.where(is_third, trial, third)),
            last_move=move,
            move_before=move_before,
            evaluations=section.evaluations + 1,
        )

    near, best, far, evaluations = bracket
    low, high = jnp.minimum(near.at, far.at), jnp.maximum(near.at, far.at)
    second, third = optax.tree.where(near.value < far.value, (near, far), (far, near))
    start = _Section(low, high, best, second, third, high - low, high - low, evaluations)
    end = jax.lax.while_loop(is_wide, cut, start)
    return end.best, end.evaluations


def _next_move(section: _Section, least: jax.Array) -> tuple[jax.Array, jax.Array]:
    """To the parabola's vertex while such moves shrink fast, and else to the golden section."""
    low, high = section.low, section.high
    best, second, third = section.best, section.second, section.third
    to_second, to_third = second.at - best.at, third.at - best.at
    slope = (second.value - best.value) / to_second
    slope_change = (third.value - best.value) / to_third - slope
    vertex = (to_second - (to_third - to_second) * (slope / slope_change)) / 2
    is_inside = (best.at + vertex > low) & (best.at + vertex < high)
    is_trusted = is_inside & (jnp.abs(vertex) < jnp.abs(section.move_before) / 2)

    larger_side = jnp.where(best.at - low > high - best.at, low, high) - best.at
    move = jnp.where(is_trusted, vertex, _GOLDEN * larger_side)
    # A point this close to a known one would tell nothing.
    room = jnp.minimum(jnp.abs(move), jnp.minimum(best.at + move - low, high - best.at - move))
    move = jnp.where(room < least, jnp.sign(larger_side) * least, move)
    return move, jnp.where(is_trusted, section.last_move, larger_side)
