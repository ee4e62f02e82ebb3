"""Grid and launch."""

import math

from torch import Tensor

from . import _tuning
from ._device import device_info, on_device
from ._kernels.rotate import rotate_kernel


def rotate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_out: Tensor, k_out: Tensor, interleaved: bool, adjoint: bool
) -> None:
    """Rotate q and k, `[..., T, heads, D]`, into the outputs. The tables are `[B or 1, T, width]`."""
    if q.numel() + k.numel() == 0:
        return
    if q.ndim > 4:
        _rotate_many_axes(q, k, cos, sin, q_out, k_out, interleaved, adjoint)
        return
    length, q_heads, head_size = q.shape[-3:]
    k_heads = k.shape[-2]
    tokens = length * (q.shape[0] if q.ndim == 4 else 1)
    pairs = cos.shape[-1] if interleaved else cos.shape[-1] // 2

    tiles = _tuning.select_tiles(device_info(q.device))
    rows = max(1, tiles.tile_bytes // (_power_of_two(head_size) * q.itemsize))
    block_heads = math.gcd(q_heads, k_heads, tiles.most_heads, rows)
    block_tokens = rows // block_heads
    programs = -(-tokens // block_tokens) * ((q_heads + k_heads) // block_heads)
    with on_device(q.device):
        rotate_kernel[(programs,)](
            (q, *_head_strides(q), q_out, *_head_strides(q_out)),
            (k, *_head_strides(k), k_out, *_head_strides(k_out)),
            (cos, *_table_strides(cos), sin, *_table_strides(sin)),
            tokens,
            length,
            Q_HEADS=q_heads,
            K_HEADS=k_heads,
            HEAD_SIZE=head_size,
            PAIRS=pairs,
            INTERLEAVED=interleaved,
            ADJOINT=adjoint,
            BLOCK_TOKENS=block_tokens,
            BLOCK_HEADS=block_heads,
            BLOCK_PAIRS=_power_of_two(pairs),
            BLOCK_REST=_power_of_two(head_size - 2 * pairs),
            num_warps=tiles.warps,
            # Eager PyTorch rounds each product before it adds.
            enable_fp_fusion=False,
        )


def _rotate_many_axes(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_out: Tensor, k_out: Tensor, interleaved: bool, adjoint: bool
) -> None:
    states = (q, k, q_out, k_out)
    if all(x.shape[0] == 1 or x.numel() == 0 or x.stride(0) == x.shape[1] * x.stride(1) for x in states):
        if q.ndim == 5 and cos.shape[0] > 1:
            cos, sin = cos.repeat(q.shape[0], 1, 1), sin.repeat(q.shape[0], 1, 1)
        q, k, q_out, k_out = (x.flatten(0, 1) for x in states)
        rotate(q, k, cos, sin, q_out, k_out, interleaved, adjoint)
        return
    for index in range(q.shape[0]):
        rotate(q[index], k[index], cos, sin, q_out[index], k_out[index], interleaved, adjoint)


def _head_strides(x: Tensor) -> tuple[int, ...]:
    return x.stride() if x.ndim == 4 else (0, *x.stride())


def _table_strides(table: Tensor) -> tuple[int, ...]:
    return (0, *table.stride()[1:]) if table.shape[0] == 1 else table.stride()


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
