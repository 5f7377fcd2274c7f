"""Loss and error against time."""

from pathlib import Path
from typing import Any

from bench.runner import Figures

Results = dict[str, dict[str, Figures]]


def curves(results: Results, path: Path) -> None:
    """A panel for each case, with the first seed's loss for each solver."""
    _draw(results, path, "tab20", xlabel="seconds", ylabel="loss", xscale="log")


def errors(results: Results, path: Path, xlabel: str = "seconds, without compiling") -> None:
    _draw(results, path, "tab10", xlabel=xlabel, ylabel="relative L2 error", xlim=(0, None))


def _draw(results: Results, path: Path, palette: str, **settings: Any) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    columns = min(3, len(results))
    rows = -(-len(results) // columns)
    figure = Figure(figsize=(3.8 * columns, 2.7 * rows + 1), layout="constrained")
    lines = {}
    for place, (case, solvers) in enumerate(results.items(), 1):
        axes = figure.add_subplot(rows, columns, place, title=case, yscale="log")
        for colour, (name, figures) in enumerate(solvers.items()):
            style: Any = {"color": colormaps[palette](colour - 1), "linewidth": 1.2}
            if name == "ox":
                name, style = "optax_ext", {"color": "black", "linewidth": 2.5, "zorder": 3}
            if "curve" in figures:
                (lines[name],) = axes.plot(*zip(*figures["curve"], strict=True), **style)
        axes.set(**settings)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=2 * columns - 1)
    figure.savefig(path, dpi=90)
