"""The environment variables of the processes that the sessions start."""

import os
from pathlib import Path

from .layout import import_paths


def variables(*, hide_gpu: bool = False, first_path: Path | None = None) -> dict[str, str]:
    """What to add to this process's environment so that the checkout runs without being installed."""
    # An offline machine may get nox, pytest or the benchmarks' peers from the inherited path.
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    paths = [*([first_path] if first_path else []), *import_paths(), *inherited]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        # Left on by the shell, it would make a benchmark time the interpreter. What needs it turns it on.
        "TRITON_INTERPRET": "0",
        **({"CUDA_VISIBLE_DEVICES": ""} if hide_gpu else {}),
    }
