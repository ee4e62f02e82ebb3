# A copy of shared/src/kernel_shared/copied/gluon.py. Edit that file and run `nox -s sync`.
"""Whether the Gluon kernels can run with this Triton. If not, the portable kernels do."""

import triton

from .interpreter import is_stock_interpreter

# Gluon is experimental, and changes between releases.
_KNOWN_RELEASE = triton.__version__.split(".")[:2] in [["3", str(minor)] for minor in range(6, 10)]


def has_gluon() -> bool:
    """The interpreter has none, unless tests install their model of it, which they may do after this import."""
    return _KNOWN_RELEASE and not is_stock_interpreter()
