"""Grids and launches."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._common.device import device_info, on_device
from .._common.launch_cache import Launch
from .._common.overlap import is_same_view
from .._norm.kernels.norm_backward import norm_backward_kernel
from . import tuning
from .form import Form
from .kernels.rotate import rotate_kernel

_NARROWEST_ROW = 32
"""Narrower heads count as this wide, since a tile of many rows spends its registers on their addresses."""

Repeat: TypeAlias = Callable[..., None]
"""Takes (q, k, q_out, k_out, cos, sin, positions, q_weight, k_weight), in the same layouts as before."""


class Spec(NamedTuple):
    """What a kernel is compiled for."""

    q_heads: int
    k_heads: int
    head_size: int
    pairs: int
    interleaved: bool
    per_pair: bool
    round_products: bool
    adjoint: bool
    has_rest: bool
    """Whether there are features beyond the rotated ones that must be read."""
    alignment: int
    """Divides the offset of every head."""
    table_alignment: int
    block_tokens: int
    block_heads: int
    block_pairs: int
    block_rest: int


def rotate(
    q: Tensor,
    k: Tensor,
    q_out: Tensor,
    k_out: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    form: Form,
    *,
    adjoint: bool = False,
    weights: tuple[Tensor, Tensor] | None = None,
    eps: float = 0.0,
) -> Repeat | None:
    """Rotate q and k, `[..., T, heads, D]`, into the outputs. A single launch returns a quick way to repeat it.

    The tables are `[B or 1, T, width]`. With `positions`, `[B or 1, T]`, both are the cache as `[1, rows, R]`. With
    `weights`, each head is normalised first. Either allows at most four axes.
    """
    if q.numel() + k.numel() == 0:
        return None
    if q.ndim > 4:
        _rotate_many_axes(q, k, q_out, k_out, cos, sin, form, adjoint)
        return None
    length, q_heads, head_size = q.shape[-3:]
    k_heads, tokens = k.shape[-2], math.prod(q.shape[:-2])
    pairs = cos.shape[-1] if form.per_pair and positions is None else cos.shape[-1] // 2
    in_place = all(x.numel() == 0 or is_same_view(x, out) for x, out in ((q, q_out), (k, k_out)))
    has_rest = 2 * pairs < head_size and not in_place

    work: tuning.Work = "norm" if weights else "partial" if has_rest else "whole" if positions is None else "positions"
    tiles = tuning.select_tiles(device_info(q.device), work)
    rows = _rows(tiles.tile_bytes, head_size if has_rest else 2 * pairs, q)
    block_heads = math.gcd(q_heads, k_heads, tiles.most_heads, rows)
    spec = Spec(
        q_heads,
        k_heads,
        head_size,
        pairs,
        form.interleaved,
        form.per_pair,
        round_products=q.dtype == cos.dtype and not form.round_once,
        adjoint=adjoint,
        has_rest=has_rest,
        alignment=_alignment([_head_strides(x) for x in (q, k, q_out, k_out) if x.numel()]),
        table_alignment=_alignment([_table_strides(cos), _table_strides(sin)]),
        block_tokens=rows // block_heads,
        block_heads=block_heads,
        block_pairs=_power_of_two(pairs),
        block_rest=_power_of_two(head_size - 2 * pairs),
    )
    programs = -(-tokens // spec.block_tokens) * ((q_heads + k_heads) // block_heads)
    # Eager PyTorch rounds each product before it adds. After a norm there are no such bits to match.
    launch = Launch(rotate_kernel, programs, q.device, num_warps=tiles.warps, enable_fp_fusion=weights is not None)
    q_weight, k_weight = weights or (None, None)
    constants = (
        (*_head_strides(q), *_head_strides(q_out), *(() if q_weight is None else q_weight.stride())),
        (*_head_strides(k), *_head_strides(k_out), *(() if k_weight is None else k_weight.stride())),
        (*_table_strides(cos), *_table_strides(sin), *(() if positions is None else _table_strides(positions))),
        tokens,
        length,
        cos.shape[1],
        float(eps),
        spec,
    )

    def repeat(*tensors: Tensor | None) -> None:
        launch(*tensors, *constants)

    repeat(q, k, q_out, k_out, cos, sin, positions, q_weight, k_weight)
    return repeat


def norm_backward(
    x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, grad_out: Tensor, grad_x: Tensor, interleaved: bool, eps: float
) -> Tensor:
    """Write `grad_x`, and return the weight's gradient."""
    if x.numel() == 0:
        return weight.new_zeros(weight.shape)
    length, heads, head_size = x.shape[-3:]
    tokens = math.prod(x.shape[:-2])
    pairs = cos.shape[-1] if interleaved else cos.shape[-1] // 2
    device = device_info(x.device)
    row = tuning.select_backward(device)
    rows = _rows(row.tile_bytes, head_size, x)
    strides = [_head_strides(each) for each in (x, grad_out, grad_x)]
    spec = Spec(
        heads,
        0,
        head_size,
        pairs,
        interleaved,
        per_pair=interleaved,
        round_products=False,
        adjoint=True,
        has_rest=2 * pairs < head_size,
        alignment=_alignment(strides),
        table_alignment=_alignment([_table_strides(cos), _table_strides(sin)]),
        block_tokens=1,
        block_heads=rows,
        block_pairs=_power_of_two(pairs),
        block_rest=_power_of_two(head_size - 2 * pairs),
    )
    tiles = -(-tokens * heads // rows)
    programs = min(tiles, device.multiprocessors * row.programs_per_multiprocessor)
    shares = x.new_empty((programs, head_size), dtype=torch.float32)
    with on_device(x.device):
        norm_backward_kernel[(programs,)](
            *(x, grad_out, grad_x, weight, shares, cos, sin),
            *(*strides, weight.stride(0), (*_table_strides(cos), *_table_strides(sin))),
            *(tokens, length, tiles, float(eps), spec),
            num_warps=row.warps,
            enable_fp_fusion=True,
        )
    return shares.sum(0).to(weight.dtype)


def _rotate_many_axes(
    q: Tensor, k: Tensor, q_out: Tensor, k_out: Tensor, cos: Tensor, sin: Tensor, form: Form, adjoint: bool
) -> None:
    states = (q, k, q_out, k_out)
    if all(x.shape[0] == 1 or x.numel() == 0 or x.stride(0) == x.shape[1] * x.stride(1) for x in states):
        if q.ndim == 5 and cos.shape[0] > 1:
            cos, sin = cos.repeat(q.shape[0], 1, 1), sin.repeat(q.shape[0], 1, 1)
        q, k, q_out, k_out = (x.flatten(0, 1) for x in states)
        rotate(q, k, q_out, k_out, cos, sin, None, form, adjoint=adjoint)
        return
    for index in range(q.shape[0]):
        rotate(q[index], k[index], q_out[index], k_out[index], cos, sin, None, form, adjoint=adjoint)


def _head_strides(x: Tensor) -> tuple[int, ...]:
    return x.stride() if x.ndim == 4 else (0, *x.stride())


def _table_strides(table: Tensor) -> tuple[int, ...]:
    return (0, *table.stride()[1:]) if table.shape[0] == 1 else table.stride()


def _alignment(strides: Sequence[tuple[int, ...]]) -> int:
    return math.gcd(16, *(stride for each in strides for stride in each[:-1]))


def _rows(tile_bytes: int, features: int, x: Tensor) -> int:
    return max(1, tile_bytes // (_power_of_two(max(features, _NARROWEST_ROW)) * x.itemsize))


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
