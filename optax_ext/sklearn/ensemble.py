"""What the two estimators share: scaled inputs, and networks that each hold out other rows."""

import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, ClassVar

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_random_state, check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data

import optax_ext as ox
from optax_ext.checks import check_choice

Layers = list[tuple[Any, Any]]

# Networks train in JAX, and predict in NumPy, which compiles nothing. `xp` is either.
_ACTIVATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "tanh": lambda xp, x: xp.tanh(x),
    "logistic": lambda xp, x: (1 + xp.tanh(x / 2)) / 2,
    "relu": lambda xp, x: xp.maximum(x, 0),
    "identity": lambda xp, x: x,
}
_SOLVERS = ("levenberg_marquardt", "bayesian_levenberg_marquardt", "ssbroyden", "bfgs", "lbfgs")
# The patience and the most steps, for methods with and without the Gauss-Newton matrix.
_FEW_STEPS, _MANY_STEPS = (10, 300), (100, 10_000)
_MOST_PRODUCTS = 3e10  # For one Gauss-Newton matrix, which then takes some tenths of a second.


def _outputs(activation: str, layers: Layers, x: Any) -> Any:
    for kernel, bias in layers[:-1]:
        x = x @ kernel + bias
        x = _ACTIVATIONS[activation](x.__array_namespace__(), x)
    return x @ layers[-1][0] + layers[-1][1]


def network(activation: str) -> Callable[[Layers, Any], Any]:
    return functools.partial(_outputs, activation)


class Ensemble(BaseEstimator):
    small_solver: ClassVar[str]  # What `solver="auto"` means while its matrix is small.

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = (32, 32),
        activation: str = "tanh",
        *,
        solver: str = "auto",
        alpha: float = 0.0,
        n_estimators: int = 5,
        validation_fraction: float = 0.2,
        max_iter: int | None = None,
        n_iter_no_change: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.activation = activation
        self.solver = solver
        self.alpha = alpha
        self.n_estimators = n_estimators
        self.validation_fraction = validation_fraction
        self.max_iter = max_iter
        self.n_iter_no_change = n_iter_no_change
        self.random_state = random_state

    def _check_settings(self) -> None:
        check_choice("activation", self.activation, _ACTIVATIONS)
        check_choice("solver", self.solver, ("auto", *_SOLVERS))
        check_scalar(self.alpha, "alpha", Real, min_val=0)
        check_scalar(self.n_estimators, "n_estimators", Integral, min_val=1)
        bounds = {"min_val": 0, "max_val": 1, "include_boundaries": "neither"}
        check_scalar(self.validation_fraction, "validation_fraction", Real, **bounds)
        for width in np.atleast_1d(self.hidden_layer_sizes):
            check_scalar(width, "hidden_layer_sizes", Integral, min_val=1)
        for name in ("max_iter", "n_iter_no_change"):
            if getattr(self, name) is not None:
                check_scalar(getattr(self, name), name, Integral, min_val=1)

    def _fit_members(
        self, loss: Any, x: np.ndarray, y: np.ndarray, outputs: int, strata: np.ndarray
    ) -> np.ndarray:
        """Trains the networks, and gives the rows that each one has held out."""
        rng = check_random_state(self.random_state)
        self.scaler_ = StandardScaler().set_output(transform="default").fit(x)
        x = self.scaler_.transform(x)
        order = _mixed_order(strata, rng)
        count = np.clip(round(self.validation_fraction * len(x)), 1, len(x) - 1)
        sizes = [x.shape[1], *np.atleast_1d(self.hidden_layer_sizes), outputs]
        self.solver_ = self._choose_solver(sizes, residuals=(len(x) - count) * outputs)
        patience, max_steps = _FEW_STEPS if "marquardt" in self.solver_ else _MANY_STEPS

        def train(rows: np.ndarray) -> ox.Result:
            return ox.minimize(
                loss,
                _random_layers(sizes, rng),
                getattr(ox, self.solver_)(),
                batch=(x[rows[count:]], y[rows[count:]]),
                validation=(x[rows[:count]], y[rows[:count]]),
                patience=self.n_iter_no_change or patience,
                max_steps=self.max_iter or max_steps,
            )

        turns = np.array([np.roll(order, -turn * count) for turn in range(self.n_estimators)])
        results = [train(rows) for rows in turns]
        if self.max_iter and any(result.status is ox.Status.MAX_STEPS for result in results):
            message = "The held-out loss was still falling after `max_iter` steps. Raise it."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        self.networks_ = [jax.device_get(result.params) for result in results]
        self.n_iter_ = max(result.steps for result in results)
        return turns[:, :count]

    def _choose_solver(self, sizes: list[int], residuals: int) -> str:
        if self.solver != "auto":
            return self.solver
        weights = sum((m + 1) * n for m, n in itertools.pairwise(sizes))
        products = residuals * min(residuals, weights) ** 2
        return self.small_solver if products <= _MOST_PRODUCTS else "lbfgs"

    def _member_outputs(self, x: np.ndarray) -> np.ndarray:
        """Of the shape (networks, rows, outputs)."""
        x = self.scaler_.transform(x)
        return np.array([_outputs(self.activation, layers, x) for layers in self.networks_])

    def _checked_inputs(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, dtype=np.float64)


def _mixed_order(strata: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """A random order of the rows in which every stretch has its share of each stratum."""
    places = np.empty(len(strata))
    for stratum in np.unique(strata):
        (rows,) = np.nonzero(strata == stratum)
        places[rows] = (rng.permutation(len(rows)) + rng.uniform()) / len(rows)
    return np.argsort(places)


def _random_layers(sizes: list[int], rng: np.random.RandomState) -> Layers:
    return [(rng.normal(size=(m, n)) / m**0.5, np.zeros(n)) for m, n in itertools.pairwise(sizes)]
