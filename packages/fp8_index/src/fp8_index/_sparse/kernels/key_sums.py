"""Sums the gradients of keys that many queries select, with atomics.

A float32 sum depends on the order of its terms, and a sum of integers does not. So to repeat its bits, a kernel runs
twice: once to find each key's largest term, and then to add the terms in fixed point, in units set by that one.
"""

from typing import NamedTuple

import triton
import triton.language as tl

_EXPONENT = tl.constexpr(0x7F800000)
_ONE = tl.constexpr(0x3F800000)
_SMALLEST_POWER = tl.constexpr(0x00800000)
_LARGEST_POWER = tl.constexpr(0x7E800000)  # Its inverse is the smallest.


class KeySums(NamedTuple):
    totals: tl.tensor | None
    """`[N, features]`, in float32 or in fixed point. `None` in the run that finds the `largest`."""
    largest: tl.tensor | None
    """For fixed point: int32 `[N]`, the bits of a float32's magnitude. Those of NaN are the highest."""
    steps: tl.tensor
    """Of the fixed point, in the power of two below a key's largest term."""


@triton.jit
def _power_below(largest: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(largest & _EXPONENT, _SMALLEST_POWER), _LARGEST_POWER)


@triton.jit
def add_to_keys(
    sums: KeySums,
    slots: tl.tensor,
    live: tl.tensor,
    terms: tl.tensor,
    features: tl.tensor,
    STOP: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """To those of the `features` below STOP, of a key's SIZE."""
    if sums.totals is None:
        largest = tl.max(terms.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
        tl.atomic_max(sums.largest + slots, largest, live, sem="relaxed")
    else:
        if sums.largest is not None:
            power = _power_below(tl.load(sums.largest + slots, live, 0))
            inverse = (-power + 2 * _ONE).to(tl.float32, bitcast=True)
            terms = (terms * inverse[:, None] * sums.steps).to(tl.int64)
        pointers = sums.totals + slots.to(tl.int64)[:, None] * SIZE + features[None, :]
        tl.atomic_add(pointers, terms, live[:, None] & (features < STOP)[None, :], sem="relaxed")


@triton.jit
def key_sums_kernel(sums: KeySums, result: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """Turns one key's fixed point into floats. If one of its terms was not finite, all its features are NaN."""
    key, features = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    largest, totals = tl.load(sums.largest + key), tl.load(sums.totals + key * SIZE + features, features < SIZE)
    power = tl.where(largest < _EXPONENT, _power_below(largest).to(tl.float32, bitcast=True), float("nan"))
    tl.store(result + key * SIZE + features, totals.to(tl.float32) / sums.steps * power, features < SIZE)
