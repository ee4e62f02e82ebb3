"""Grids and launches."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .._common.interpreter import check_interpreter
from .._common.recorder import Recorder
from .._common.sizes import ceil_div, next_power_of_two
from . import layout, tuning
from .checks import as_batched, as_heads
from .kernels.rotate import rotate_kernel
from .ops import NAME, CacheOptions, Options

_NARROWEST_ROW = 32
"""Narrower heads count as this wide, since a tile of many rows spends its registers on their addresses."""


class Config(NamedTuple):
    """What a kernel is compiled for."""

    q_heads: int
    k_heads: int
    head_size: int
    """Without the features in `front`."""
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
    front: int = 0
    """How many features come before the rotated ones, and must be copied."""
    block_front: int = 1


class Norm(NamedTuple):
    q_weight: Tensor
    k_weight: Tensor
    eps: float
    tiles: tuning.Tiles


def forward(
    recorder: Recorder,
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    q_out: Tensor,
    k_out: Tensor | None,
    options: Options,
) -> None:
    check_interpreter(NAME, q.dtype, has_loops=False)
    states = with_keys(*layout.swap_heads(options.head_axis, q, k, q_out, k_out))
    if positions is None:
        cos, sin = as_batched(cos, states[0]), as_batched(sin, states[0])
    rotate(recorder, states, cos, sin, positions, options)


def forward_into(
    recorder: Recorder,
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_embed: Tensor | None,
    k_embed: Tensor | None,
    new_q: Tensor,
    new_k: Tensor | None,
    options: Options,
) -> None:
    """There is a new output where the caller gave none."""
    recorder.mark_written(q_embed, k_embed)
    q_out, k_out = new_q if q_embed is None else q_embed, new_k if k_embed is None else k_embed
    forward(recorder, q, k, cos, sin, None, q_out, k_out, options)


def in_place(
    recorder: Recorder, q: Tensor, k: Tensor | None, cache: Tensor, positions: Tensor, options: CacheOptions
) -> None:
    check_interpreter("rotary_embedding", q.dtype, has_loops=False)
    recorder.mark_written(q, k)
    if options.head_size is not None:
        q, k = as_heads(q, positions, options.head_size), k if k is None else as_heads(k, positions, options.head_size)
        cache, positions = cache[None], positions[None] if positions.ndim == 1 else positions
    # The features before the offset stay as they are, so the kernel need not know of them.
    states = [x[..., options.offset :] for x in with_keys(q, k, q, k)]
    rotate(recorder, states, cache, cache, positions, options.rotation(in_place=True)._replace(offset=0))


def with_keys(q: Tensor, k: Tensor | None, q_out: Tensor, k_out: Tensor | None) -> tuple[Tensor, ...]:
    """To the kernel, absent keys are keys with no heads."""
    return (q, q[..., :0, :], q_out, q_out[..., :0, :]) if k is None or k_out is None else (q, k, q_out, k_out)


def rotate(
    recorder: Recorder,
    states: Sequence[Tensor],
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    options: Options,
    norm: Norm | None = None,
) -> None:
    """`states` are q, k and their outputs, as `[..., T, heads, D]`.

    The tables are `[B or 1, T, width]`. With `positions`, `[B or 1, T]`, both are the cache as `[1, rows, R]`.
    """
    if states[0].numel() + states[1].numel() == 0:
        return
    if not all(map(layout.batch_axes_merge, states)):
        for index in range(states[0].shape[0]):
            rotate(recorder, [x[index] for x in states], cos, sin, positions, options, norm)
        return
    cos, sin = layout.merged_table(recorder, cos, states[0]), layout.merged_table(recorder, sin, states[0])
    q, k, q_out, k_out = states = [layout.merged(recorder, x) for x in states]
    length, q_heads, head_size = *q.shape[-3:-1], q.shape[-1] - options.offset
    k_heads, tokens = k.shape[-2], math.prod(q.shape[:-2])
    pairs = cos.shape[-1] if options.per_pair and positions is None else cos.shape[-1] // 2
    has_rest = 2 * pairs < head_size and not options.in_place
    q_strides, k_strides, q_out_strides, k_out_strides = strides = [layout.head_strides(x) for x in states]
    table_strides = [layout.TableStrides(*layout.broadcast_strides(table)) for table in (cos, sin)]

    work: tuning.Work = "partial" if has_rest or options.offset else "whole" if positions is None else "positions"
    tiles = norm.tiles if norm else tuning.select_tiles(recorder.device, work)
    rows = tile_rows(tiles.tile_bytes, q.shape[-1] if work == "partial" else 2 * pairs, q)
    block_heads = math.gcd(q_heads, k_heads, tiles.most_heads, rows)
    config = Config(
        q_heads=q_heads,
        k_heads=k_heads,
        head_size=head_size,
        pairs=pairs,
        interleaved=options.interleaved,
        per_pair=options.per_pair,
        round_products=q.dtype == cos.dtype and not options.round_once,
        adjoint=options.adjoint,
        has_rest=has_rest,
        alignment=layout.alignment(*[each for x, each in zip(states, strides, strict=True) if x.numel()]),
        table_alignment=layout.alignment(*table_strides),
        block_tokens=rows // block_heads,
        block_heads=block_heads,
        block_pairs=next_power_of_two(pairs),
        block_rest=next_power_of_two(head_size - 2 * pairs),
        front=options.offset,
        block_front=next_power_of_two(options.offset),
    )
    recorder.launch(
        rotate_kernel,
        ceil_div(tokens, config.block_tokens) * ((q_heads + k_heads) // block_heads),
        *(q, k, q_out, k_out, cos, sin, positions, norm and norm.q_weight, norm and norm.k_weight),
        *(q_strides, q_out_strides, norm and norm.q_weight.stride(0)),
        *(k_strides, k_out_strides, norm and norm.k_weight.stride(0)),
        *(*table_strides, None if positions is None else layout.PositionStrides(*layout.broadcast_strides(positions))),
        *(tokens, length, cos.shape[1], float(norm.eps) if norm else 0.0, config),
        num_warps=tiles.warps,
        # Eager PyTorch rounds each product before it adds. After a norm there are no such bits to match.
        enable_fp_fusion=norm is not None,
    )


def tile_rows(tile_bytes: int, features: int, x: Tensor) -> int:
    return max(1, tile_bytes // (next_power_of_two(max(features, _NARROWEST_ROW)) * x.itemsize))
