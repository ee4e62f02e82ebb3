"""The launches around a kernel that uses `kernels/key_sums.py`."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._common.recorder import Recorder
from .._common.sizes import next_power_of_two
from .kernels.key_sums import KeySums, key_sums_kernel

_BITS_OF_A_SUM = 61
"""Beside its sign, and two for a term, which is less than four times its key's power of two."""


def sum_over_keys(recorder: Recorder, launch: Callable[[KeySums], None], result: Tensor, terms: int) -> None:
    """`result` is contiguous, with features last. No key gets more than so many `terms`."""
    if result.numel() == 0:
        return
    keys, size = result.shape[:-1].numel(), result.shape[-1]
    if not torch.are_deterministic_algorithms_enabled():
        totals = _zeros(recorder, result.shape, torch.float32)
        launch(KeySums(totals, None, 1.0))
        recorder.run(Tensor.copy_, result, totals)
        return
    steps = 2.0 ** (_BITS_OF_A_SUM - terms.bit_length())
    sums = KeySums(_zeros(recorder, result.shape, torch.int64), _zeros(recorder, (keys,), torch.int32), steps)
    launch(sums._replace(totals=None))
    launch(sums)
    recorder.launch(key_sums_kernel, keys, sums, result, size, next_power_of_two(size))


def _zeros(recorder: Recorder, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    zeros = recorder.empty(shape, dtype)
    recorder.run(Tensor.zero_, zeros)
    return zeros
