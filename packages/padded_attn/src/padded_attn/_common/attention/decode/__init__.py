# A copy of shared/src/kernel_shared/copied/attention/decode/__init__.py. Edit that file and run `nox -s sync`.
"""Causal attention of each request's new tokens to its cache, paged or not, with or without forget gates."""
