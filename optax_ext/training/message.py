"""One sentence on why a run ended, and what to try."""

import jax
import numpy as np

from optax_ext.checks import PyTree
from optax_ext.verdict.finding import Finding, Reason

_MOST_NAMES = 5

_BY_STATUS = {
    "CONVERGED": "The run has reached a minimum, which may be a local one",
    "TARGET_REACHED": "The loss has reached `target`",
    "EARLY_STOPPED": "The validation loss has stopped falling, so these are its best weights",
    "MAX_STEPS": "The run has taken `max_steps` steps: raise that, and go on with `resume=`",
    "STALLED": "The run makes no more progress, and no minimum is confirmed: try another start",
    "NON_FINITE": (
        "The loss, its gradient or the weights became NaN or infinite: look for NaNs in the data, "
        "a root or logarithm of zero, or a rate that is too large"
    ),
    "TIME_LIMIT": "The run has used up `max_seconds`: go on with `resume=`",
    "STOPPED": "The run has not ended by itself: go on with `resume=`",
}
_BY_REASON = {
    Reason.SLOPE: (
        "The method makes no more progress, though the loss could still fall: try another method "
        "or rate, inputs that are centred and scaled, or float64"
    ),
    Reason.SADDLE: "The run has stalled at a saddle or a maximum: try another start",
    Reason.PLATEAU: (
        "The run has stalled on a plateau, where weights have lost their effect: try a start "
        "nearer to the answer"
    ),
    Reason.UNDERFLOW: "The loss is too small for its type: scale the data up, or use float64",
    Reason.UNRESOLVED: (
        "The run has stalled where rounding hides whether the loss could still fall: try inputs "
        "that are centred and scaled, fewer weights, or float64"
    ),
}


def message(status: str, finding: Finding | None, params: PyTree) -> str:
    """`status` is the name of one."""
    sentence = _BY_STATUS[status]
    if finding is None or status not in ("CONVERGED", "STALLED", "MAX_STEPS"):
        return f"{sentence}."
    if status == "STALLED":
        sentence = _BY_REASON.get(Reason(int(finding.reason)), sentence)
    names = _names(np.asarray(finding.is_idle), params)
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES:] = [f"{len(names) - _MOST_NAMES} more"]
    return f"{sentence} (no effect on the loss: {', '.join(names)})." if names else f"{sentence}."


def _names(is_marked: np.ndarray, params: PyTree) -> list[str]:
    """Of the marked leaves, or of single weights if a leaf has few."""
    paths, leaves = zip(*jax.tree.leaves_with_path(params), strict=True)
    parts = np.split(is_marked, np.cumsum([np.size(leaf) for leaf in leaves])[:-1])
    names = []
    for path, leaf, part in zip(paths, leaves, parts, strict=True):
        name = "params" + jax.tree_util.keystr(path)
        if part.size and part.all():
            names.append(f"`{name}`")
        elif part.sum() > _MOST_NAMES:
            names.append(f"{part.sum()} weights of `{name}`")
        else:
            places = np.argwhere(part.reshape(np.shape(leaf)))
            names += [f"`{name}{place.tolist()}`" for place in places]
    return names
