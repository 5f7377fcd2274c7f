"""Accuracy on NIST's problems, from both starts, in float64 and in float32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import optax_ext as ox
from bench import nist_problems
from bench.nist_problems import Problem
from bench.runner import Figures, Suite

_STEPS = 10_000
_TIGHT = 1e-15  # The peers' default tolerances would stop them several digits sooner.

Fit = Callable[[np.ndarray], Any]


def _residuals(problem: Problem) -> Callable[[Any], jax.Array]:
    return lambda params: jax.vmap(problem.residual, (None, 0))(params, problem.data)


def _ours(method: str, problem: Problem) -> Fit:
    loss, optimizer = ox.least_squares(problem.residual), getattr(ox, method)()
    return lambda start: (
        ox.minimize(loss, start, optimizer, batch=problem.data, max_steps=_STEPS).params
    )


def _scipy(method: str, problem: Problem) -> Fit:
    from scipy.optimize import least_squares

    function, jacobian = jax.jit(_residuals(problem)), jax.jit(jax.jacfwd(_residuals(problem)))
    options = {"ftol": _TIGHT, "xtol": _TIGHT, "gtol": _TIGHT, "max_nfev": _STEPS}
    return lambda start: least_squares(function, start, jacobian, method=method, **options).x


def _optimistix(problem: Problem) -> Fit:
    import optimistix as optx

    def function(params: Any, _: None) -> jax.Array:
        return _residuals(problem)(params)

    solver: Any = optx.LevenbergMarquardt(_TIGHT, _TIGHT)
    return lambda start: (
        optx.least_squares(function, solver, start, max_steps=_STEPS, throw=False).value
    )


def _nlls_gram(problem: Problem) -> Fit:
    import nlls_gram

    solver = nlls_gram.LevenbergMarquardt(_residuals(problem))
    return lambda start: solver.solve(jax.numpy.asarray(start), max_steps=_STEPS).x


SOLVERS: dict[str, Callable[[Problem], Fit]] = {
    "ox LM": partial(_ours, "levenberg_marquardt"),
    "ox BFGS": partial(_ours, "bfgs"),
    "SciPy lm": partial(_scipy, "lm"),
    "SciPy trf": partial(_scipy, "trf"),
    "Optimistix LM": _optimistix,
    "nlls-gram": _nlls_gram,
}


def measure(case: str, name: str, seed: int, limit: float) -> Figures:
    jax.config.update("jax_enable_x64", case == "float64")
    digits: list[float] = []
    for problem in map(nist_problems.load, nist_problems.MODELS):
        digits += map(problem.digits, map(SOLVERS[name](problem), problem.starts))
    solved = sum(count >= nist_problems.SOLVED_DIGITS for count in digits)
    return {"solved": solved, "digits": np.mean(digits)}


SUITE = Suite(
    cases=["float64", "float32"],
    solvers=lambda case: list(SOLVERS) if case == "float64" else ["ox LM", "ox BFGS"],
    measure=measure,
    columns={"solved": ("Solved", "{:.0f}".format), "digits": ("Mean digits", "{:.1f}".format)},
    is_seeded=False,
)
