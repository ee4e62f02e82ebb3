# A copy of shared/src/kernel_shared/copied/attention/__init__.py. Edit that file and run `nox -s sync`.
"""What the attention kernels of several packages share."""
