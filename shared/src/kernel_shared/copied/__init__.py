"""Run-time code that the packages carry as checked-in copies, so that each one stands alone.

Edit it here and run `nox -s sync`. A file that only some packages need is listed in `ci/sync_copies.py`.
"""
