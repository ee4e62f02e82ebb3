# A copy of shared/src/kernel_shared/copied/gluon.py. Edit that file and run `nox -s sync`.
"""Whether the Gluon kernels can run with this Triton. If not, the portable kernels do."""

from .internals import is_known_triton
from .interpreter import is_stock_interpreter


def has_gluon() -> bool:
    """Gluon is experimental, and changes between releases. The interpreter has none, unless tests model it."""
    return is_known_triton() and not is_stock_interpreter()
