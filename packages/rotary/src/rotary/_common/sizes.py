# A copy of shared/src/kernel_shared/copied/sizes.py. Edit that file and run `nox -s sync`.
"""Rounding of sizes on the host. Triton has the same functions, but importing it is slow, and so are they."""


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def next_power_of_two(size: int) -> int:
    """1 for a size of 0."""
    return 1 << max(size - 1, 0).bit_length()


def padded_width(size: int) -> int:
    """The smallest size from `size` up that `tl.dot` takes."""
    return max(next_power_of_two(size), 16)
