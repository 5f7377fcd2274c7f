"""The named methods: each is a direction and a search, and works on any scalar loss.

`update` needs `params` and `value_fn`, and gives the whole step: chain no learning rate after it.
"""

from typing import TypeAlias

import optax

from optax_ext.checks import Scalar
from optax_ext.line_search.moller import scale_by_moller_step
from optax_ext.line_search.wolfe import scale_by_wolfe_linesearch
from optax_ext.second_order.broyden import scale_by_bfgs, scale_by_ssbfgs, scale_by_ssbroyden
from optax_ext.second_order.conjugate_gradient import Formula, moller, scale_by_conjugate_gradient
from optax_ext.second_order.lbfgs import scale_by_lbfgs, scale_by_one_step_secant
from optax_ext.second_order.newton import scale_by_newton, scale_by_newton_cg
from optax_ext.second_order.searched import searched

Search: TypeAlias = optax.GradientTransformation | None
Method: TypeAlias = optax.GradientTransformationExtraArgs

_WOLFE = scale_by_wolfe_linesearch()
_WOLFE_UP_TO_ONE = scale_by_wolfe_linesearch(max_first_step=1.0)
_WOLFE_FROM_ONE = scale_by_wolfe_linesearch(min_first_step=1.0, max_first_step=1.0)


def bfgs(*, linesearch: Search = None, max_size: int | None = None) -> Method:
    """BFGS: `scale_by_bfgs` with its tuned start, and a strong Wolfe search.

    Args:
        linesearch: Another search, ours or Optax's.
        max_size: The most weights to accept; 16,384 by default.

    Example:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> def rosenbrock(w):
        ...     return 100 * (w[1] - w[0] ** 2) ** 2 + (1 - w[0]) ** 2
        >>> print(ox.minimize(rosenbrock, jnp.array([-1.2, 1.0]), ox.bfgs()).params.round(4))
        [1. 1.]
    """
    return searched(scale_by_bfgs(max_size, tuned_start=True), linesearch or _WOLFE_UP_TO_ONE)


def ssbfgs(*, linesearch: Search = None, max_size: int | None = None) -> Method:
    """Self-scaled BFGS: `scale_by_ssbfgs` and a strong Wolfe search. Arguments as for `bfgs`."""
    return searched(scale_by_ssbfgs(max_size), linesearch or _WOLFE)


def ssbroyden(*, linesearch: Search = None, max_size: int | None = None) -> Method:
    """Self-scaled Broyden: `scale_by_ssbroyden` and a Wolfe search. Arguments as for `bfgs`."""
    return searched(scale_by_ssbroyden(max_size), linesearch or _WOLFE)


def lbfgs(memory_size: int = 10, *, linesearch: Search = None) -> Method:
    """Limited-memory BFGS: `scale_by_lbfgs` with its tuned start, and a Wolfe search."""
    return searched(scale_by_lbfgs(memory_size, tuned_start=True), linesearch or _WOLFE_UP_TO_ONE)


def one_step_secant(*, linesearch: Search = None) -> Method:
    """`scale_by_one_step_secant` and a strong Wolfe search, or `linesearch`."""
    return searched(scale_by_one_step_secant(), linesearch or _WOLFE)


def conjugate_gradient(
    formula: Formula | None = None,
    powell_restart: Scalar | None = 0.2,
    *,
    linesearch: Search = None,
) -> Method:
    """`scale_by_conjugate_gradient` and a close strong Wolfe search, or `linesearch`."""
    direction = scale_by_conjugate_gradient(formula, powell_restart)
    return searched(direction, linesearch or scale_by_wolfe_linesearch(curv_rtol=0.1))


def scaled_conjugate_gradient(initial_damping: Scalar = 1e-4) -> Method:
    """Møller's method: conjugate directions, and `scale_by_moller_step` in place of a search.

    It restarts by Powell's test, where the paper does after as many steps as there are weights.
    """
    return searched(scale_by_conjugate_gradient(moller), scale_by_moller_step(initial_damping))


def newton(*, linesearch: Search = None, max_size: int | None = None) -> Method:
    """Newton's method: `scale_by_newton` and a strong Wolfe search. Arguments as for `bfgs`."""
    return searched(scale_by_newton(max_size), linesearch or _WOLFE_FROM_ONE)


def newton_cg(max_products: int = 250, *, linesearch: Search = None) -> Method:
    """Matrix-free Newton: `scale_by_newton_cg` and a strong Wolfe search, or `linesearch`."""
    return searched(scale_by_newton_cg(max_products), linesearch or _WOLFE_FROM_ONE)
