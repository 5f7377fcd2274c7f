"""The named methods: each is a direction and a search. All but one work on any scalar loss.

`update` needs `params` and `value_fn`, and gives the whole step: chain no learning rate after it.
"""

import optax

from optax_ext.checks import Scalar
from optax_ext.line_search.moller import scale_by_moller_step
from optax_ext.line_search.wolfe import scale_by_wolfe_linesearch
from optax_ext.second_order.broyden import scale_by_bfgs, scale_by_ssbfgs, scale_by_ssbroyden
from optax_ext.second_order.conjugate_gradient import Formula, moller, scale_by_conjugate_gradient
from optax_ext.second_order.kronecker_lbfgs import scale_by_kronecker_lbfgs
from optax_ext.second_order.lbfgs import scale_by_lbfgs, scale_by_one_step_secant
from optax_ext.second_order.line_search_method import with_search
from optax_ext.second_order.newton import scale_by_newton, scale_by_newton_cg

type Search = optax.GradientTransformation | None
type Method = optax.GradientTransformationExtraArgs

_WOLFE = scale_by_wolfe_linesearch()
_WOLFE_UP_TO_ONE = scale_by_wolfe_linesearch(max_first_step=1.0)
_WOLFE_FROM_ONE = scale_by_wolfe_linesearch(min_first_step=1.0, max_first_step=1.0)


def bfgs(*, linesearch: Search = None, max_size: int | None = None) -> Method:
    """BFGS: `scale_by_bfgs` with its tuned start, and a strong Wolfe search.

    `w −= α H g`, with α from the search. After a step `s` that changed the gradient by `y`,
    `H ← (I − ρ s yᵀ) H (I − ρ y sᵀ) + ρ s sᵀ`, where `ρ = 1 / y·s`.

    Args:
        linesearch: Another search, ours or Optax's.
        max_size: The most weights to accept; 16,384 by default.

    Example:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> def rosenbrock(w):
        ...     return 100 * (w[1] - w[0] ** 2) ** 2 + (1 - w[0]) ** 2
        >>> print(ox.minimize(rosenbrock, jnp.array([-1.2, 1.0]), ox.bfgs()).params.round(4))
        [1. 1.]

    References:
        Nocedal and Wright, Numerical Optimization, 2006, section 6.1.
    """
    return with_search(scale_by_bfgs(max_size, tuned_start=True), linesearch or _WOLFE_UP_TO_ONE)


def ssbfgs(*, linesearch: Search = None, max_size: int | None = None) -> Method:
    """Self-scaled BFGS: `scale_by_ssbfgs` and a strong Wolfe search. Arguments as for `bfgs`.

    As `bfgs`, but before each update `H` is divided by `τ = min(1, y·s / s·H⁻¹s)`.

    Example:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> result = ox.minimize(lambda w: jnp.cosh(w - 3), 0.0, ox.ssbfgs())
        >>> print(f"{result.params:.2f}")
        3.00

    References:
        Al-Baali, Numerical experience with a class of self-scaling quasi-Newton algorithms, 1998.
    """
    return with_search(scale_by_ssbfgs(max_size), linesearch or _WOLFE)


def ssbroyden(*, linesearch: Search = None, max_size: int | None = None) -> Method:
    """Self-scaled Broyden: `scale_by_ssbroyden` and a Wolfe search. Arguments as for `bfgs`.

    `w −= α H g`, and `H ← (H − Hy Hyᵀ / y·Hy + φ (y·Hy) v vᵀ) / τ + s sᵀ / y·s`, where
    `v = s / y·s − Hy / y·Hy`. The scale τ and the mixture φ are chosen anew at each step.

    Example:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> result = ox.minimize(lambda w: jnp.cosh(w - 3), 0.0, ox.ssbroyden())
        >>> print(f"{result.params:.2f}")
        3.00

    References:
        Urbán, Stefanou and Pons, Unveiling the optimization process of physics informed neural
        networks, 2025.
    """
    return with_search(scale_by_ssbroyden(max_size), linesearch or _WOLFE)


def lbfgs(memory_size: int = 10, *, linesearch: Search = None) -> Method:
    """Limited-memory BFGS: `scale_by_lbfgs` with its tuned start, and a Wolfe search.

    `w −= α H g`, where `H` is a multiple of the identity after the updates of `bfgs` for only the
    last `memory_size` steps. It is never formed.

    Example:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> result = ox.minimize(lambda w: jnp.cosh(w - 3), 0.0, ox.lbfgs())
        >>> print(f"{result.params:.2f}")
        3.00

    References:
        Nocedal and Wright, Numerical Optimization, 2006, section 7.2.
    """
    return with_search(
        scale_by_lbfgs(memory_size, tuned_start=True), linesearch or _WOLFE_UP_TO_ONE
    )


def kronecker_lbfgs(*, linesearch: Search = None) -> Method:
    """L-BFGS for networks: `scale_by_kronecker_lbfgs` and a strong Wolfe search, or `linesearch`.

    `w −= α H g`, as for `lbfgs`, but `H` starts from a layer-by-layer estimate of `(JᵀJ)⁻¹`. It
    needs an objective from `least_squares` or `supervised`.

    Example:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> x = jnp.array([[1.0, 100.0], [1.0, 101.0], [1.0, 102.0]])
        >>> loss = ox.least_squares(lambda w, row: row @ w - (3 * row[1] - 300))
        >>> print(ox.minimize(loss, jnp.zeros(2), ox.kronecker_lbfgs(), batch=x).params.round())
        [-300.    3.]

    References:
        George et al., Fast approximate natural gradient descent in a Kronecker-factored eigenbasis,
        2018.
    """
    return with_search(scale_by_kronecker_lbfgs(), linesearch or _WOLFE_UP_TO_ONE)


def one_step_secant(*, linesearch: Search = None) -> Method:
    """`scale_by_one_step_secant` and a strong Wolfe search, or `linesearch`.

    `w −= α H g`, where `H` is `(y·s / y·y) I` after the update of `bfgs` for the last step alone.

    Example:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> result = ox.minimize(lambda w: jnp.cosh(w - 3), 0.0, ox.one_step_secant())
        >>> print(f"{result.params:.2f}")
        3.00

    References:
        Battiti, First- and second-order methods for learning: between steepest descent and Newton's
        method, 1992.
    """
    return with_search(scale_by_one_step_secant(), linesearch or _WOLFE)


def conjugate_gradient(
    formula: Formula | None = None,
    powell_restart: Scalar | None = 0.2,
    *,
    linesearch: Search = None,
) -> Method:
    """`scale_by_conjugate_gradient` and a close strong Wolfe search, or `linesearch`.

    `d = g + β d`, `w −= α d`. By default `β = max(0, g·(g − old) / old·old)`, where `old` is the
    last gradient.

    Example:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> result = ox.minimize(lambda w: jnp.cosh(w - 3), 0.0, ox.conjugate_gradient())
        >>> print(f"{result.params:.2f}")
        3.00

    References:
        Hager and Zhang, A survey of nonlinear conjugate gradient methods, 2006.
    """
    direction = scale_by_conjugate_gradient(formula, powell_restart)
    return with_search(direction, linesearch or scale_by_wolfe_linesearch(curv_rtol=0.1))


def scaled_conjugate_gradient(initial_damping: Scalar = 1e-4) -> Method:
    """Møller's method: conjugate directions, and `scale_by_moller_step` in place of a search.

    `d = g + β d`, `w −= α d`, with `α = g·d / (d·Hd + λ d·d)` for the Hessian `H` and a damping λ.
    It restarts by Powell's test, where the paper does after as many steps as there are weights.

    Example:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> result = ox.minimize(lambda w: jnp.cosh(w - 3), 0.0, ox.scaled_conjugate_gradient())
        >>> print(f"{result.params:.2f}")
        3.00

    References:
        Møller, A scaled conjugate gradient algorithm for fast supervised learning, 1993.
    """
    return with_search(scale_by_conjugate_gradient(moller), scale_by_moller_step(initial_damping))


def newton(*, linesearch: Search = None, max_size: int | None = None) -> Method:
    """Newton's method: `scale_by_newton` and a strong Wolfe search. Arguments as for `bfgs`.

    `w −= α H⁻¹ g`, with the Hessian `H` made positive definite where it is not.

    Example:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> result = ox.minimize(lambda w: jnp.cosh(w - 3), 0.0, ox.newton())
        >>> print(f"{result.params:.2f}")
        3.00

    References:
        Nocedal and Wright, Numerical Optimization, 2006, section 3.4.
    """
    return with_search(scale_by_newton(max_size), linesearch or _WOLFE_FROM_ONE)


def newton_cg(max_products: int = 250, *, linesearch: Search = None) -> Method:
    """Matrix-free Newton: `scale_by_newton_cg` and a strong Wolfe search, or `linesearch`.

    `w −= α d`, where `d` roughly solves `H d = g`, from up to `max_products` products with the
    Hessian `H`.

    Example:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> result = ox.minimize(lambda w: jnp.cosh(w - 3), 0.0, ox.newton_cg())
        >>> print(f"{result.params:.2f}")
        3.00

    References:
        Nocedal and Wright, Numerical Optimization, 2006, section 7.1.
    """
    return with_search(scale_by_newton_cg(max_products), linesearch or _WOLFE_FROM_ONE)
