# A copy of shared/src/kernel_shared/copied/attention/sm90/__init__.py. Edit that file and run `nox -s sync`.
"""Attention for Hopper, in Gluon.

One program stays on each multiprocessor and takes jobs from a counter. A job holds 128 *resident* tokens, and streams
tiles of the other side past them. Two *math* warpgroups own 64 resident tokens each. One *loader* warp fills shared
memory for them, and is the only part that knows about masks, sequences or gates: `jobs.py` says what it hands over.
"""
