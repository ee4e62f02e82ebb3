# A copy of shared/src/kernel_shared/copied/_gluon.py. Edit that file and run `nox -s sync`.
"""Which releases of Triton the Gluon kernels are written for."""

import triton

# Gluon is experimental, and changes between releases. On any other, the portable kernels run.
KNOWN_TRITON = triton.__version__.split(".")[:2] in [["3", str(minor)] for minor in range(6, 10)]
