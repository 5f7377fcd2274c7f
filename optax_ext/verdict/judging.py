"""The order of the looks. Each is compiled only when a run first needs it."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from optax_ext.checks import is_traced
from optax_ext.compiling import compiled
from optax_ext.objectives.objective import Structured
from optax_ext.sharding import with_automatic_axes
from optax_ext.vectors import changed_if, is_network
from optax_ext.verdict import conjugate_look, elsewhere, first_look, jacobian_look, many_weights
from optax_ext.verdict.finding import Finding, Reason
from optax_ext.verdict.site import Question, Site

_MAX_EXACT_WEIGHTS = 256  # Up to here the whole Hessian is formed.


def _program(look: Callable[..., Finding]) -> Callable[..., Finding]:
    @compiled
    @with_automatic_axes
    @jax.default_matmul_precision("highest")
    def verdict(question: Question, *so_far: Finding) -> Finding:
        return look(Site(question), *so_far)

    return verdict


_at_a_glance = _program(first_look.at_a_glance)
_by_hessian, _by_products = _program(first_look.by_hessian), _program(many_weights.by_products)
# Each takes up the findings that it is paired with.
_OF_RESIDUALS = [
    ([Reason.UNRESOLVED, Reason.UNDERFLOW], _program(jacobian_look.by_jacobian)),
    ([Reason.REDUNDANT], _program(jacobian_look.by_rank)),
]
_OF_FEW_WEIGHTS = [([Reason.UNRESOLVED], _program(conjugate_look.by_conjugate_directions))]
_OF_ALL = [([Reason.IDLE], _program(elsewhere.by_use))]


def judge(question: Question) -> Finding:
    if optax.tree.size(question.params) > _MAX_EXACT_WEIGHTS:
        finding, looks = _by_products(question), _OF_ALL
    else:
        finding, looks = _of_few_weights(question), _OF_FEW_WEIGHTS + _OF_ALL
        if isinstance(question.loss.objective, Structured):
            looks = _OF_RESIDUALS + looks
    for reasons, look in looks:
        if is_traced(finding):
            is_due = jnp.isin(finding.reason, jnp.array(reasons))
            finding = changed_if(is_due, functools.partial(look, question), finding)
        elif int(finding.reason) in reasons:
            finding = look(question, finding)
    return finding


def _of_few_weights(question: Question) -> Finding:
    # A glance would be wasted on a network, and where all looks are compiled anyway.
    if not is_traced(question) and not is_network(question.params):
        finding = _at_a_glance(question)
        if int(finding.reason) == Reason.MINIMUM:
            return finding
    return _by_hessian(question)
