"""The regressor, and its error bars."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import validate_data

import optax_ext as ox
from optax_ext.sklearn.ensemble import Ensemble, Layers, network

_LEVEL, _WIDTH = 0.95, 1.96
_COMMON_SHARE = 0.5  # Of the mean squared error, the part that counts for every row alike.


class MLPRegressor(MultiOutputMixin, RegressorMixin, Ensemble):
    """Averages a few networks, each stopped early on its own held-out rows.

    It standardises inputs and targets itself, and predicts in the targets' units.

    Args:
        hidden_layer_sizes: The width of each hidden layer.
        activation: `"tanh"`, `"logistic"`, `"relu"` or `"identity"`.
        solver: `"levenberg_marquardt"`, `"bayesian_levenberg_marquardt"`, `"ssbroyden"`, `"bfgs"`
            or `"lbfgs"`. `"auto"` takes the Bayesian one, or `"lbfgs"` for large problems.
        alpha: Times the sum of squared weights, it is added to the mean loss on standardised data.
        n_estimators: The number of networks.
        validation_fraction: The share of the rows that each network holds out. They take turns.
        max_iter: The most steps for a network: by default 300 for Levenberg-Marquardt, else 10,000.
        n_iter_no_change: How many steps to wait for a new low of the held-out loss: by default 10
            for Levenberg-Marquardt, else 100.
        random_state: Decides the starting weights and the held-out rows.

    Attributes:
        networks_: For each network, the kernel and the bias of each layer.
        solver_: The solver that was used.
        n_iter_: The most steps that a network took.

    Example:
        >>> import numpy as np
        >>> from optax_ext.sklearn import MLPRegressor
        >>> X = np.linspace(0, 3, 50)[:, None]
        >>> model = MLPRegressor(8, random_state=0).fit(X, 100 * np.sin(X[:, 0]))
        >>> print(model.predict([[np.pi / 2]]).round())
        [100.]
    """

    small_solver = "bayesian_levenberg_marquardt"

    def fit(self, X: Any, y: Any) -> Self:
        """Trains on the rows of `X`. `y` has a number, or a row of numbers, for each."""
        self._check_settings()
        checks = {"multi_output": True, "y_numeric": True, "ensure_min_samples": 2}
        x, y = validate_data(self, X, y, dtype=np.float64, **checks)
        self._target_shape = y.shape[1:]
        y = y.reshape(len(y), -1).astype(np.float64)
        self.target_scaler_ = StandardScaler().set_output(transform="default").fit(y)
        y = self.target_scaler_.transform(y)
        loss = ox.least_squares(functools.partial(_errors, network(self.activation)), self.alpha)
        held_out = self._fit_members(loss, x, y, y.shape[1], strata=np.zeros(len(y)))
        self._common_variance, self._stretch = _calibration(self._member_outputs(x), y, held_out)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The prediction for each row, and with `return_std` its standard deviation as well.

        The deviation grows where the networks disagree, as they do away from the data. It is
        calibrated on held-out rows, so that about 95% of new targets lie within 1.96 deviations.
        """
        outputs, scaler = self._member_outputs(self._checked_inputs(X)), self.target_scaler_
        mean = scaler.inverse_transform(outputs.mean(axis=0))
        std = scaler.scale_ * self._stretch * np.sqrt(self._common_variance + outputs.var(axis=0))
        mean, std = (array.reshape(-1, *self._target_shape) for array in (mean, std))
        return (mean, std) if return_std else mean


def _errors(apply: Callable[[Layers, Any], jax.Array], layers: Layers, example: Any) -> jax.Array:
    return apply(layers, example[0]) - example[1]


def _calibration(outputs: np.ndarray, y: np.ndarray, held_out: np.ndarray) -> list[np.ndarray]:
    """For each output, `a` and `c` for error bars of the form `c sqrt(a + disagreement)`."""
    errors = np.take_along_axis(outputs - y, held_out[..., None], axis=1)
    disagreement = outputs.var(axis=0)[held_out]
    square = np.mean(errors**2, axis=(0, 1)) + np.finfo(float).tiny
    ratios = np.abs(errors) / np.sqrt(_COMMON_SHARE * square + disagreement)
    # These are errors of single networks. The average's square is less by their disagreement.
    averaging = np.sqrt(np.maximum(1 - disagreement.mean(axis=(0, 1)) / square, 0.5))
    return [_COMMON_SHARE * square, averaging * np.quantile(ratios, _LEVEL, axis=(0, 1)) / _WIDTH]
