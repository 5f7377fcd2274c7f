"""The method that `minimize` runs, and the optimizer that it takes when it is given none."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_ext.batch_statistics import map_statistics, statistics_mask
from optax_ext.bounded import bounded
from optax_ext.checks import PyTree
from optax_ext.compiling import result_types
from optax_ext.first_order.from_optax import adam
from optax_ext.freeze import freeze
from optax_ext.link import Link, as_method
from optax_ext.objectives.objective import Objective, Structured
from optax_ext.objectives.supervised import Supervised
from optax_ext.second_order.gauss_newton import gauss_newton
from optax_ext.second_order.levenberg_marquardt import levenberg_marquardt
from optax_ext.second_order.methods import bfgs, kronecker_lbfgs, lbfgs, ssbroyden
from optax_ext.sharding import count_devices, with_automatic_axes
from optax_ext.training.opening import after_soap
from optax_ext.vectors import FORMULA_WEIGHTS, is_network, working_dtype

type Choice = tuple[str, optax.GradientTransformation]

# Up to here, LM's matrix costs fewer gradients than the steps that it saves.
_CHEAP_MATRIX_SIDE = 200
# From here on, a network's layers tell its curvature sooner than a dense matrix learns it.
_LAYERED_WEIGHTS = 1000
# Up to here, a dense inverse Hessian is cheap to read, and soon learned.
_DENSE_WEIGHTS = 3000
# Past this side, an iterative solve is faster than a factorisation.
_MATRIX_SIDE = 4096
# Up to here, more pairs than usual save more steps than they cost, and take little memory.
_LONG_MEMORY_WEIGHTS = 100_000
# From so many examples on, or so many residuals of at least a tenth as many examples, mini-batches
# teach a network more in the time of one pass over all of them.
_MANY_EXAMPLES, _MANY_RESIDUALS = 20_000, 100_000
_ADAM_RATE = 3e-3


def choose_optimizer(
    loss: Objective,
    params: PyTree,
    batch: PyTree,
    context: PyTree,
    batch_size: int | None,
    has_moving_points: bool = False,
    may_open: bool = True,
) -> Choice:
    """A method and its name, from the kind of objective, the sizes and the precision alone.

    `may_open` allows a first stage on mini-batches, which knows neither bounds nor `resample`.
    """
    weights = optax.tree.size(params)
    is_noisy = batch_size is not None and batch_size < max(map(len, jax.tree.leaves(batch)))
    if not isinstance(loss, Structured):
        if is_noisy:
            return "adam", adam(_ADAM_RATE)
        if weights <= FORMULA_WEIGHTS:
            return "bfgs", bfgs()
        return ("ssbroyden", ssbroyden()) if weights <= _DENSE_WEIGHTS else _lbfgs(weights)
    if is_noisy:
        return "gauss_newton", gauss_newton()

    terms = result_types(_residuals, loss, params, batch, context)
    count = sum(term.size for term in terms)
    if min(weights, count) <= _CHEAP_MATRIX_SIDE:
        return _levenberg_marquardt(weights, count)
    # Points that move would spoil the pairs from which a quasi-Newton method learns.
    if has_moving_points and weights <= _MATRIX_SIDE:
        return _levenberg_marquardt(weights, count)
    is_layered = weights > _LAYERED_WEIGHTS and _has_cheap_layers(params, count)
    if not is_layered and not is_network(params):  # Each weight may have its own units.
        return _levenberg_marquardt(weights, count)
    # The last digits of float64, and derivatives by the inputs, need what couples the layers.
    is_double = working_dtype(params) == jnp.float64
    is_exacting = weights <= _DENSE_WEIGHTS and (is_double or len(terms) > 1)
    is_exacting &= not isinstance(loss, Supervised)
    may_open &= is_layered and is_network(params) and not is_exacting
    if may_open and _has_many_examples(batch, count):
        return "soap, then kronecker_lbfgs", after_soap(kronecker_lbfgs())
    if isinstance(loss, Supervised):
        # The long steps of a dense matrix can saturate a classifier's units for good.
        return ("kronecker_lbfgs", kronecker_lbfgs()) if is_layered else _lbfgs(weights)

    if is_exacting or (weights <= _DENSE_WEIGHTS and not is_layered):
        return "ssbroyden", ssbroyden()
    if not is_layered or (is_double and count <= _MATRIX_SIDE):
        return _levenberg_marquardt(weights, count)
    return "kronecker_lbfgs", kronecker_lbfgs()


def second_choice(first: str, params: PyTree) -> optax.GradientTransformation | None:
    """For a formula that has stalled. Each kind of damping avoids plateaus that the other meets."""
    if first == "levenberg_marquardt" and optax.tree.size(params) <= FORMULA_WEIGHTS:
        return levenberg_marquardt(scaling="marquardt", max_size=_MATRIX_SIDE)
    return None


def method_for(optimizer: Any, params: PyTree, bounds: Any) -> Any:
    """The optimizer, within the bounds, and kept from the batch statistics."""
    optimizer = optimizer if bounds is None else bounded(optimizer, *bounds)
    return as_method(_sparing_statistics(optimizer, params))


def _sparing_statistics(optimizer: Any, params: PyTree) -> optax.GradientTransformation:
    """Batch statistics get no gradient, but a penalty or weight decay would still move them."""
    if (mask := statistics_mask(params)) is None:
        return optimizer
    if isinstance(method := as_method(optimizer), Link):
        return freeze(optimizer, mask)

    # A chain may hold masks of its own, so it has to see all leaves.
    def update(*arguments: PyTree, **keywords: Any) -> tuple[PyTree, PyTree]:
        updates, state = method.update(*arguments, **keywords)
        return map_statistics(jnp.zeros_like, updates), state

    return optax.GradientTransformationExtraArgs(method.init, update)


def _has_cheap_layers(params: PyTree, residuals: int) -> bool:
    """Whether most weights are in matrices, which cost less to rotate than a gradient does."""
    sizes = [leaf.size for leaf in jax.tree.leaves(params) if leaf.ndim > 1]
    return sum(sizes) > optax.tree.size(params) / 2 and residuals >= 8 * max(sizes) ** 0.5


def _has_many_examples(batch: PyTree, residuals: int) -> bool:
    examples = max(map(len, jax.tree.leaves(batch)), default=0)
    is_wide = residuals >= _MANY_RESIDUALS and examples >= _MANY_EXAMPLES // 10
    return (examples >= _MANY_EXAMPLES or is_wide) and count_devices(batch) == 1


def _lbfgs(weights: int) -> Choice:
    return "lbfgs", lbfgs(30) if weights <= _LONG_MEMORY_WEIGHTS else lbfgs()


def _levenberg_marquardt(weights: int, residuals: int) -> Choice:
    # Without a matrix, each correction is a whole iterative solve.
    corrects = weights > FORMULA_WEIGHTS and min(weights, residuals) <= _MATRIX_SIDE
    method = levenberg_marquardt(corrections=8 if corrects else None, max_size=_MATRIX_SIDE)
    return "levenberg_marquardt", method


@with_automatic_axes
def _residuals(loss: Structured, params: PyTree, batch: PyTree, context: PyTree) -> list[jax.Array]:
    return [term.residuals(params) for term in loss.squares_at(params, batch, context)]
