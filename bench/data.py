"""Where the reference data are. They are not part of the project: see docs/benchmarks.md."""

import os
from pathlib import Path

VARIABLE = "OPTAX_EXT_DATA"


def data_path(name: str) -> Path:
    """A file or folder below `$OPTAX_EXT_DATA`."""
    if VARIABLE not in os.environ or not (path := Path(os.environ[VARIABLE], name)).exists():
        raise FileNotFoundError(
            f"Reference data not found: set {VARIABLE} to a folder that holds {name} "
            "(see docs/benchmarks.md)."
        )
    return path
