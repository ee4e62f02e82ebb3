# A copy of shared/src/kernel_shared/copied/cancellation.py. Edit that file and run `nox -s sync`.
"""When attention's backward pass must correct delta, each query's out . grad_out.

The logits' gradient is P (dP - delta), and delta holds the rounding of the output. That error is as large as the
result where dP and delta nearly cancel. It can be measured, since the exact delta is the sum of P dP, but that takes
one more walk over the keys.
"""

import torch

# Beyond these, random inputs stay within one step of the dtype without the correction.
FEW_KEYS = 8
FEW_FEATURES = 2


def needs_corrected_delta(dtype: torch.dtype, keys: int, value_size: int) -> bool:
    """`keys` is the most that a query can see. A float32 output is as accurate as the correction would be."""
    return dtype.itemsize == 2 and (keys <= FEW_KEYS or value_size <= FEW_FEATURES)
