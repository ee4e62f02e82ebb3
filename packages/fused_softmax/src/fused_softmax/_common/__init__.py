# A copy of shared/src/kernel_shared/copied/__init__.py. Edit that file and run `nox -s sync`.
"""Run-time code that every package carries a copy of, as `_common`, so that each one stands alone."""
