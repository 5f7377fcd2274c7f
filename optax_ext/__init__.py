"""Classic ways of training a neural network, as Optax transformations."""

from optax_ext.objectives.least_squares import LeastSquares, least_squares
from optax_ext.second_order.levenberg_marquardt import LevenbergMarquardtState, levenberg_marquardt
from optax_ext.training.compare import Comparison, compare
from optax_ext.training.minimize import minimize
from optax_ext.training.result import History, Result, Status

__all__ = [
    "Comparison",
    "History",
    "LeastSquares",
    "LevenbergMarquardtState",
    "Result",
    "Status",
    "compare",
    "least_squares",
    "levenberg_marquardt",
    "minimize",
]
