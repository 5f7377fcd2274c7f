"""Curve fits with random units, offsets, starts and types, and SciPy's opinion of each result.

`python -m tests.training.curve_fits 2000` prints the counts for that many.
"""

import collections
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import optax_ext as ox

POINTS = 40

# Each has its formula, and its weights for inputs from `x0` to `x0 + dx` and outputs of size `dy`
# above `y0`.
MODELS = {
    "line": (
        lambda xp, w, x: w[0] + w[1] * x,
        lambda x0, dx, y0, dy: [y0 - dy * x0 / dx, dy / dx],
    ),
    "parabola": (
        lambda xp, w, x: w[0] + w[1] * x + w[2] * x**2,
        lambda x0, dx, y0, dy: [y0 + dy * (x0 / dx) ** 2, -2 * dy * x0 / dx**2, dy / dx**2],
    ),
    "decay": (
        lambda xp, w, x: w[0] * xp.exp(-x / w[1]) + w[2],
        lambda x0, dx, y0, dy: [dy * np.exp(x0 / (0.3 * dx + x0)), 0.3 * dx + x0, y0],
    ),
    "logistic": (
        lambda xp, w, x: w[0] * (1 + xp.tanh(w[1] * (x - w[2]))) + w[3],
        lambda x0, dx, y0, dy: [dy / 2, 5 / dx, x0 + dx / 2, y0],
    ),
    "peak": (
        lambda xp, w, x: w[0] * xp.exp(-(((x - w[1]) / w[2]) ** 2)) + w[3],
        lambda x0, dx, y0, dy: [dy, x0 + 0.4 * dx, dx / 5, y0],
    ),
    "saturation": (
        lambda xp, w, x: w[0] * x / (w[1] + x),
        lambda x0, dx, y0, dy: [dy, x0 + dx / 3],
    ),
    "redundant": (
        lambda xp, w, x: w[0] * w[1] * xp.exp(w[2] * x),
        lambda x0, dx, y0, dy: [dy**0.5, 2 * dy**0.5, -2 / (x0 + dx)],
    ),
}


class Fit(NamedTuple):
    model: str
    is_plain: bool
    dtype: type
    x: np.ndarray
    y: np.ndarray
    truth: np.ndarray
    start: np.ndarray


def draw(seed, models=tuple(MODELS), plain_share=0.25, dtypes=(np.float32, np.float32, np.float64)):
    rng = np.random.default_rng(seed)
    model, dtype = str(rng.choice(models)), dtypes[rng.integers(len(dtypes))]
    dx, dy = 10 ** rng.uniform(-4, 4, 2)
    x0, y0 = np.array([dx, dy]) * 10 ** rng.uniform(-1, 2.5, 2) * rng.integers(0, 2, 2)
    formula, weights = MODELS[model]
    truth = np.array(weights(x0, dx, y0, dy))
    x = (x0 + dx * np.sort(rng.uniform(size=POINTS))).astype(dtype)
    noise = dy * rng.choice([0, 1e-4, 1e-2, 0.1]) * rng.normal(size=POINTS)
    y = (formula(np, truth, x.astype(float)) + noise).astype(dtype)
    spread = rng.normal(size=truth.size)
    starts = [np.ones(truth.size), *(truth * np.exp(s * spread) for s in (0.002, 0.1, 1))]
    start = starts[rng.integers(len(starts))].astype(dtype)
    return Fit(model, rng.uniform() < plain_share, dtype, x, y, truth, start)


def run(fit):
    formula = MODELS[fit.model][0]

    def residual(w, point):
        return formula(jnp, w, point[0]) - point[1]

    def plain(w, batch):
        return jnp.mean(residual(w, batch) ** 2)

    with jax.enable_x64(fit.dtype is np.float64):
        loss = plain if fit.is_plain else ox.least_squares(residual)
        return ox.minimize(loss, fit.start, batch=(fit.x, fit.y), max_steps=3000)


class Opinion(NamedTuple):
    can_fall: bool  # From our answer, SciPy lowers the loss by more than rounding explains.
    is_at_minimum: bool  # Our loss is the one that SciPy reaches from the true weights.


@np.errstate(all="ignore")
def opinion(fit, weights):
    formula, x, y = MODELS[fit.model][0], fit.x.astype(float), fit.y.astype(float)
    weights = np.asarray(weights, float)

    def residuals(w):
        return formula(np, w, x) - y

    def jacobian(w):  # By complex steps, which are exact to rounding.
        steps = 1e-30 * np.where(w == 0, 1, np.abs(w))
        return np.nan_to_num(
            np.stack([residuals(w + 1j * s).imag for s in np.diag(steps)], 1) / steps
        )

    def solved(w):
        tight = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "max_nfev": 500}
        return scipy.optimize.least_squares(
            residuals, w, jacobian, method="lm", x_scale="jac", **tight
        )

    def rounding(w):
        """Of one residual: that of the terms which it is made of."""
        return np.finfo(fit.dtype).eps * np.mean(np.abs(jacobian(w)) @ np.abs(w) + np.abs(y))

    loss, best = np.mean(residuals(weights) ** 2), solved(fit.truth)
    if not np.isfinite(loss):
        return Opinion(True, False)
    lower, least = (np.mean(end.fun**2) for end in (solved(weights), best))
    # Not at SciPy's weights: where the data have no minimum, those run off and cancel.
    ours, its = rounding(weights), rounding(fit.truth)
    return Opinion(
        can_fall=loss - lower > 1e-3 * loss + ours * (loss**0.5 + 16 * ours),
        is_at_minimum=abs(loss - least)
        <= np.finfo(fit.dtype).eps * least + its * (least**0.5 / 8 + its),
    )


def tally(fits):
    """The number of runs at the minimum, and the indices of those that broke each promise."""
    found, broken = 0, collections.defaultdict(list)
    for index, fit in enumerate(fits):
        result = run(fit)
        can_fall, is_at_minimum = opinion(fit, result.params)
        found += is_at_minimum
        if result.status is ox.Status.CONVERGED and can_fall:
            broken["falsely CONVERGED"].append(index)
        if result.status is not ox.Status.CONVERGED and is_at_minimum and not can_fall:
            broken[f"{result.status} at the minimum"].append(index)
    return found, dict(broken)


def first(count):
    """Sorted, so that each program is compiled once."""
    return sorted(map(draw, range(count)), key=lambda f: (f.model, f.is_plain, str(f.dtype)))


if __name__ == "__main__":
    found, broken = tally(first(int(sys.argv[1])))
    print(f"{found} at the minimum;", {name: len(indices) for name, indices in broken.items()})
