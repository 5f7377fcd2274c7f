"""A whole run under `jit`, and what becomes of it under `vmap` if it is a small fit.

Under a plain `vmap`, every member waits in each of several nested loops for the slowest one.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext.checks import PyTree
from optax_ext.compiling import compiled
from optax_ext.curvature.jacobian import scaled_residuals
from optax_ext.jaxprs import has_forward_mode
from optax_ext.kernels import stored
from optax_ext.link import Link
from optax_ext.objectives.examples import map_on_last_axis
from optax_ext.objectives.least_squares import LeastSquares
from optax_ext.second_order import lockstep
from optax_ext.sharding import is_on_mesh
from optax_ext.sizes import sizes
from optax_ext.training import loop
from optax_ext.training.problem import Problem
from optax_ext.training.result import Status
from optax_ext.vectors import FORMULA_WEIGHTS, flatten, unflatten, working_dtype
from optax_ext.verdict.site import least_gain

_MAX_RESIDUALS = 1024
_FEWEST_IN_CHUNK = 64
_FEWEST_FITS = 32  # Fewer do not repay the compiling.

type _Member = tuple[Problem, PyTree]  # With its start.


def is_small_fit(problem: Problem, params: PyTree) -> bool:
    is_plain = (
        isinstance(problem.method, Link)
        and problem.method.is_plain_levenberg_marquardt
        and isinstance(problem.loss, LeastSquares)
        and problem.loss.l2 is None
        and all(x is None for x in (problem.sampler, problem.validation, problem.monitor))
        and all(leaf.dtype == working_dtype(params) for leaf in jax.tree.leaves(params))
    )
    # An accelerator would be slow to take the remaining fits one by one.
    if not is_plain or jax.default_backend() != "cpu" or is_on_mesh((problem, params)):
        return False
    return optax.tree.size(params) <= FORMULA_WEIGHTS


@compiled
def small_fit(problem: Problem, params: PyTree) -> loop.Run:
    """A run from `params` to its end."""
    run = jax.custom_batching.custom_vmap(_alone)
    run.def_vmap(_together)
    return run(jax.tree.map(jnp.asarray, (problem, params)))


def through_solver(problem: Any, params: PyTree) -> loop.Run | None:
    """A small fit's confirmed run in lockstep by itself, if its model has a solver inside.

    The full method and its verdict hold a dozen copies of the model, and this holds two.
    """
    if not problem.loss.has_solver():
        return None
    if not optax.tree.size(params) <= _count_residuals(problem, params) <= _MAX_RESIDUALS:
        return None
    run, is_done = _single(problem, params)
    return run if is_done else None


@compiled
def _single(problem: Problem, params: PyTree) -> tuple[loop.Run, jax.Array]:
    def for_each(function: Callable[..., PyTree], *arguments: jax.Array) -> PyTree:
        results = function(problem, params, *(x[..., 0] for x in arguments))
        return jax.tree.map(lambda x: jnp.expand_dims(x, -1), results)

    end, is_done = jax.tree.map(lambda x: x[..., 0], _in_lockstep(for_each))
    return _converged(problem, params, end), is_done


def _alone(member: _Member) -> loop.Run:
    return loop.to_the_end(member[0], loop.start(*member, None))


def _together(count: int, is_batched: list[PyTree], members: _Member) -> tuple[loop.Run, PyTree]:
    leaves, structure = jax.tree.flatten(members)
    varying = {i: leaves[i] for i, flag in enumerate(jax.tree.leaves(is_batched)) if flag}

    def member(own: dict[int, jax.Array]) -> _Member:
        return jax.tree.unflatten(structure, [own.get(i, leaf) for i, leaf in enumerate(leaves)])

    problem, params = member(_pick(varying, 0))
    size, residuals = optax.tree.size(params), _count_residuals(problem, params)
    if count < _FEWEST_FITS or not size <= residuals <= _MAX_RESIDUALS:
        runs = jax.vmap(lambda own: _alone(member(own)))(varying)
    else:
        fitting = sizes().lockstep_entries // (size * residuals)
        chunks = math.ceil(count / max(_FEWEST_IN_CHUNK, fitting))
        length = math.ceil(count / chunks / 16) * 16
        # The last chunk is filled up with copies of the first fits.
        places = jnp.arange(math.ceil(count / length) * length).reshape(-1, length) % count
        runs = jax.lax.map(lambda x: _chunk(member, _pick(varying, x), length), places)
        runs = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:count], runs)
    return runs, jax.tree.map(lambda _: True, runs)


def _chunk(member: Callable[[PyTree], _Member], own: PyTree, count: int) -> loop.Run:
    """In lockstep, and then one by one from the start, for each fit that is not confirmed."""
    transposed = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), own)

    def for_each(function: Callable[..., PyTree], *arguments: jax.Array) -> PyTree:
        return map_on_last_axis(
            lambda own, *rest: function(*member(own), *rest), (transposed, *arguments), count
        )

    end, is_done = _in_lockstep(for_each)

    def as_converged() -> loop.Run:
        return jax.vmap(lambda own, end: _converged(*member(own), end), (0, -1))(own, end)

    def with_next(carry: tuple[loop.Run, jax.Array]) -> tuple[loop.Run, jax.Array]:
        runs, is_done = carry
        index = jnp.argmin(is_done)
        run = _alone(member(_pick(own, index)))
        return jax.tree.map(lambda x, y: x.at[index].set(y), (runs, is_done), (run, True))

    def with_the_rest() -> loop.Run:
        return jax.lax.while_loop(lambda c: ~c[1].all(), with_next, (as_converged(), is_done))[0]

    # The loop would fill in each fit's history even if nothing reads it, which a branch does not.
    return jax.lax.cond(is_done.all(), as_converged, with_the_rest)


def _pick(tree: PyTree, places: Any) -> PyTree:
    return jax.tree.map(lambda x: x[places], tree)


def _in_lockstep(for_each: Callable[..., PyTree]) -> tuple[lockstep.Descent, jax.Array]:
    """Where each fit ends, and whether that is confirmed."""
    fits = lockstep.Fits(*(functools.partial(for_each, f) for f in (_columns, _clipped)))
    start, tolerance, max_steps, target = for_each(_settings)
    end = lockstep.descend(fits, start, tolerance, max_steps)
    epsilon = jnp.finfo(start.dtype).eps
    is_minimum = lockstep.is_minimum(fits, end, functools.partial(least_gain, tolerance, epsilon))
    return end, is_minimum & (end.products[-1, -1] > target) & (end.steps < max_steps)


def _residuals(problem: Any, like: PyTree, weights: jax.Array) -> jax.Array:
    terms = problem.loss.bind(problem.batch, problem.context)
    return scaled_residuals(list(terms.values()), unflatten(weights, like))


def _count_residuals(problem: Any, params: PyTree) -> int:
    terms = problem.loss.bind(problem.batch, problem.context).values()
    return sum(term.count * term.width(params) for term in terms)


def _settings(problem: Problem, params: PyTree) -> tuple[jax.Array, ...]:
    start = flatten(params)
    tolerance = jnp.asarray(0 if problem.tolerance is None else problem.tolerance, start.dtype)
    return start, tolerance, problem.max_steps, problem.target


def _columns(problem: Any, like: PyTree, weights: jax.Array) -> jax.Array:
    residuals = functools.partial(_residuals, problem, like)
    has_forward = has_forward_mode(residuals, weights)
    if has_forward and not problem.loss.has_solver():
        # XLA would compute each sine anew for each column.
        values, slope = stored(jax.linearize(residuals, weights))
        return jnp.stack([*map(slope, np.eye(len(weights), dtype=weights.dtype)), values])
    mode = jax.jacfwd if has_forward else jax.jacrev
    jacobian, values = mode(lambda weights: (residuals(weights),) * 2, has_aux=True)(weights)
    return jnp.vstack([jacobian.T, values])


def _clipped(problem: Problem, like: PyTree, weights: jax.Array) -> jax.Array:
    return weights if problem.box is None else problem.box.flat(like).clipped(weights)


def _converged(problem: Problem, params: PyTree, end: lockstep.Descent) -> loop.Run:
    run, steps = loop.start(problem, params, None), jnp.arange(len(end.values), dtype=jnp.int32)
    point = run.point._replace(
        params=unflatten(end.weights, params), value=end.products[-1, -1], step=end.steps
    )
    log = run.log.starting_with(steps <= end.steps, (end.values, None))
    new = run._replace(point=point, log=log, status=jnp.int32(Status.CONVERGED))
    return optax.tree.cast_like(new, run)
