"""The regressor, and its error bars."""

from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import validate_data

from optax_ext.sklearn.ensemble import (
    Ensemble,
    Features,
    fitted_scaler,
    has_few_inputs,
    merged_rows,
)
from optax_ext.sklearn.features import WithRanks
from optax_ext.sklearn.rows import Rows, Split

_LEVEL, _WIDTH = 0.95, 1.96
_COMMON_SHARE = 0.5  # Of the mean squared error, the part that counts for every row alike.


class MLPRegressor(MultiOutputMixin, RegressorMixin, Ensemble):
    """Averages a few networks, which held-out rows keep from overfitting.

    It scales inputs and targets itself, and predicts in the targets' units.

    Args:
        hidden_layer_sizes: The width of each hidden layer.
        activation: `"tanh"`, `"logistic"`, `"relu"` or `"identity"`. `"auto"` takes `"relu"` for
            SOAP with layers of 32 or more, and else `"tanh"`.
        solver: `"soap"`, which `"auto"` takes, chooses its own weight decay. These stop early
            instead: `"levenberg_marquardt"`, `"bayesian_levenberg_marquardt"`, `"ssbroyden"`,
            `"bfgs"` and `"lbfgs"`.
        alpha: As in scikit-learn, `alpha / 2` times the sum of squared weights is added to the
            loss summed over the rows. It acts on the scaled data.
        n_estimators: The number of networks.
        validation_fraction: The share of the rows that each network holds out. They take turns.
        max_iter: The most steps for a network. SOAP spreads its schedule over them, and by default
            takes 700, or more past 1,000 rows or with little noise. Levenberg-Marquardt takes 300
            and the rest 10,000.
        n_iter_no_change: How many steps to wait for a new low of the held-out loss. By default SOAP
            tries every decay, Levenberg-Marquardt waits 10 and the rest 100.
        random_state: Decides the starting weights, the held-out rows and the batches.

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

    solvers = (*Ensemble.solvers, "bayesian_levenberg_marquardt")
    out_activation_ = "identity"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Trains on the rows of `X`.

        Args:
            X: A row of numbers for each example.
            y: A number, or a row of numbers, for each row.
            sample_weight: How many times each row counts.
        """
        self._check_settings()
        checks = {"multi_output": True, "y_numeric": True, "ensure_min_samples": 2}
        x, y = validate_data(self, X, y, dtype=np.float64, **checks)
        self._target_shape, rows = y.shape[1:], merged_rows(x, y, sample_weight)
        self.target_scaler_ = fitted_scaler(rows.y, rows.weights)
        task = self._prepare(rows._replace(y=self.target_scaler_.transform(rows.y)))
        splits = self._splits(task, strata=None, reserves=True)
        self._train(task, splits)
        outputs = self._member_outputs(task.rows.x)
        self._common_variance, self._stretch = _calibration(outputs, task.rows, splits)
        if has_few_inputs(task.rows):  # Then the first fit served only the error bars.
            self._train(task, None)
        return self

    def _fit_features(self, rows: Rows) -> Features:
        return WithRanks.of(rows.x, rows.weights)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The prediction for each row, and with `return_std` its standard deviation as well.

        The deviation grows where the networks disagree, as they do away from the data. It is
        calibrated on held-out rows, so that about 95% of new targets lie within 1.96 deviations.
        """
        outputs, scaler = self._checked_outputs(X), self.target_scaler_
        mean = scaler.inverse_transform(outputs.mean(axis=0))
        std = scaler.scale_ * self._stretch * np.sqrt(self._common_variance + outputs.var(axis=0))
        mean, std = (array.reshape(-1, *self._target_shape) for array in (mean, std))
        return (mean, std) if return_std else mean


def _calibration(outputs: np.ndarray, rows: Rows, splits: list[Split]) -> list[np.ndarray]:
    """For each output, `a` and `c` for error bars of the form `c sqrt(a + disagreement)`."""
    # Where all inputs are equal, none could be held out.
    unseen = [split.reserved if len(split.reserved) else split.training for split in splits]
    members, indices = np.repeat(range(len(splits)), list(map(len, unseen))), np.hstack(unseen)
    errors, weights = outputs[members, indices] - rows.y[indices], rows.weights[indices]
    disagreement = outputs.var(axis=0)[indices]
    square = np.average(errors**2, axis=0, weights=weights) + np.finfo(float).tiny
    ratios = np.abs(errors) / np.sqrt(_COMMON_SHARE * square + disagreement)
    quantile = np.quantile(ratios, _LEVEL, axis=0, weights=weights, method="inverted_cdf")
    # These are errors of single networks. The average's square is less by their disagreement.
    share = np.average(disagreement, axis=0, weights=weights) / square
    return [_COMMON_SHARE * square, np.sqrt(np.maximum(1 - share, 0.5)) * quantile / _WIDTH]
