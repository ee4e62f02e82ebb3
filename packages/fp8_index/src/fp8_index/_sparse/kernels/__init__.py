"""The Triton and Gluon kernels of sparse attention."""
