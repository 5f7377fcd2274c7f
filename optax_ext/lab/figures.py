"""What the pictures have in common."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import optax
from matplotlib.axes import Axes
from matplotlib.figure import Figure

type Optimizers = Mapping[str, optax.GradientTransformation]


class Scene(NamedTuple):
    """A figure that shows its last step, and a function that shows any other."""

    figure: Figure
    show: Callable[[int], None]
    steps: int


def check_named(argument: str, given: Any, example: str) -> None:
    if not isinstance(given, Mapping) or not given:
        raise TypeError(
            f"`{argument}` must be a dict by name with at least one entry, such as "
            f'`{{"mine": {example}}}`, but it is a {type(given).__name__}.'
        )


def add_legend(figure: Figure, axes: Axes) -> None:
    """Names the lines of `axes` below the figure, where the legend hides none of them."""
    handles, labels = axes.get_legend_handles_labels()
    inches_each = 0.7 + 0.075 * max(map(len, labels))
    columns = max(1, int(figure.get_figwidth() / inches_each))
    legend = figure.legend(handles, labels, loc="outside lower center", ncols=columns)
    legend.set_frame_on(False)
    for line in legend.get_lines():
        line.set_linewidth(3)


def scale_loss_axis(axes: Axes, curves: Sequence[np.ndarray], decades: int = 30) -> None:
    """Takes a log scale where the losses span decades, down to `decades` below the first."""
    axes.grid(alpha=0.3)
    losses = np.concatenate(curves, dtype=float)
    losses, first = losses[np.isfinite(losses)], float(curves[0][0])
    if not 0 < abs(first) < np.inf:
        return
    reach = 1000 * abs(first)  # A run that diverges leaves the plot here.
    low, high = max(losses.min(), -reach), min(losses.max(), reach)
    if low >= 0 and high > 20 * low:
        low = max(losses[losses > 0].min(), first / 10**decades)
        axes.set_ylim(low / 2, high * 2)
        axes.set_yscale("log")
    elif abs(losses).max() > reach:
        axes.set_ylim(low, high)
