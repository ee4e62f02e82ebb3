"""Grids and launches of the scoring."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.device import device_info, on_device
from .._common.gluon import has_gluon
from .._common.launch_cache import Launch
from . import tuning
from .kernels.fill_tails import fill_tails_kernel
from .kernels.schedule import SETUP_STEPS
from .kernels.score import score_kernel

_NARROWEST_MATMUL = 16
_TAIL_COLUMNS = 4096
_LARGEST_INT32 = (1 << 31) - 1


class Progression(NamedTuple):
    """Stands for the index tensor whose entry i is `first + i * step`, and saves the launch that would fill it."""

    first: int
    step: int = 0


class Batch(NamedTuple):
    """Which keys each row sees."""

    cu_seqlen_q: Tensor | Progression
    k_seqlens: Tensor | Progression
    block_offset: Tensor | None
    """`None` for one request whose keys are the cache's only page, of any size."""
    max_q_seqlen: int | None
    causal: bool = False
    raw_k_seqlens: Tensor | None = None
    compress_ratio: int = 1
    row_starts: Tensor | Progression = Progression(0)
    row_ends: Tensor | Progression = Progression(0)
    """If a tensor, each row's range of keys replaces the causal rule."""


class Spec(NamedTuple):
    """What the kernel is compiled for. A cache keeps its layout for life, and constant strides cost no instructions."""

    heads: int
    head_size: int
    page_size: int
    """0 for flat keys, without a page table."""
    stride_key_page: int
    stride_key: int
    stride_feature: int
    stride_scale_page: int
    stride_scale: int
    block_queries: int
    block_heads: int
    block_keys: int
    block_requests: int
    stages: int
    split_sum: bool


def score(
    q: Tensor,
    q_s: Tensor,
    k_cache: Tensor,
    k_s_cache: Tensor,
    batch: Batch,
    scores: Tensor,
    row_k_seqlens: Tensor,
    earlier_rows: int = 0,
    unscored: int = 0,
) -> Callable[..., None] | None:
    """Write each row's count, and its scores for the keys that it sees. Both outputs are contiguous.

    They may hold only some of the rows, those after the first `earlier_rows`. The scores of a row that sees at most
    `unscored` keys may be left unwritten. May return a quick way to repeat the launch in the same layouts.
    """
    all_rows, heads, head_size = q.shape
    rows, width = scores.shape
    if rows == 0:
        return None
    if earlier_rows:
        q, q_s = q[earlier_rows:], q_s[earlier_rows:]
    device = device_info(q.device)
    if not device.has_fp8:
        q, k_cache = q.view(torch.uint8), k_cache.view(torch.uint8)
    key_strides, scale_strides = k_cache.stride(), k_s_cache.stride()
    if batch.block_offset is None:
        table, pages, page_size, requests, max_pages = row_k_seqlens[None], 1, 0, 1, 1  # The table is never read.
        key_strides, scale_strides = (0, *key_strides[1:]), (0, scale_strides[1])
    else:
        table, (pages, page_size, _), (requests, max_pages) = (
            batch.block_offset,
            k_cache.shape,
            batch.block_offset.shape,
        )
    cu_seqlen_q, stride_boundary = _with_stride(batch.cu_seqlen_q)
    k_seqlens, stride_length = _with_stride(batch.k_seqlens)
    token_counts, stride_tokens = _with_stride(batch.k_seqlens if batch.raw_k_seqlens is None else batch.raw_k_seqlens)
    row_starts, stride_start = _with_stride(batch.row_starts)
    row_ends, stride_end = _with_stride(batch.row_ends)

    # The whole batch chooses the tile, so that a window of its rows gets the same bits.
    queries = min(batch.max_q_seqlen, all_rows) if batch.max_q_seqlen else -(-all_rows // max(requests, 1))
    block_heads = max(power_of_two(heads), _NARROWEST_MATMUL)
    tiles = tuning.select_tiles(device, queries * block_heads, _can_be_direct(k_cache, key_strides))
    block_queries = min(power_of_two(queries), max(tiles.columns // block_heads, 1))
    most_query_tiles = (rows + requests * (block_queries - 1)) // block_queries
    most_steps = most_query_tiles * (SETUP_STEPS.value + -(-width // tiles.keys))
    programs = min(device.multiprocessors * tiles.programs_per_multiprocessor, most_steps // tiles.fewest_steps + 1)
    launch = Launch(_kernel(tiles), programs, q.device, num_warps=tiles.warps, enable_fp_fusion=True)
    q_strides, weight_strides = q.stride(), q_s.stride()
    strides = (
        (stride_boundary, stride_length, stride_tokens, table.stride(1), stride_start, stride_end),
        table.stride(0),
    )
    window = (rows, earlier_rows, all_rows - earlier_rows - rows, unscored)
    sizes = (width, requests, pages, max_pages, int(batch.causal), min(batch.compress_ratio, _LARGEST_INT32))
    layout = (heads, head_size, page_size, *key_strides, *scale_strides)
    tile = (block_queries, block_heads, tiles.keys, tiles.requests, tiles.stages, tiles.split_sum)
    constants = (*window, *sizes, tiles.fewest_steps, Spec._make((*layout, *tile)))

    def repeat(
        q: Tensor, q_s: Tensor, cache: tuple[Tensor, Tensor], indices: tuple[Any, ...], *outputs: Tensor
    ) -> None:
        launch((q, *q_strides, q_s, *weight_strides), cache, *indices, *strides, *outputs, *constants)

    indices = (cu_seqlen_q, k_seqlens, token_counts, table, row_starts, row_ends)
    repeat(q, q_s, (k_cache, k_s_cache), indices, scores, row_k_seqlens)
    return repeat if device.has_fp8 else None


def fill_tails(scores: Tensor, row_k_seqlens: Tensor, row_starts: Tensor | None = None) -> None:
    """Write `-inf` to the columns that each row does not see."""
    if scores.numel() == 0:
        return
    rows, width = scores.shape
    starts = _with_stride(Progression(0) if row_starts is None else row_starts)
    with on_device(scores.device):
        fill_tails_kernel[(rows * -(-width // _TAIL_COLUMNS),)](
            scores, *starts, row_k_seqlens, width, BLOCK_COLUMNS=_TAIL_COLUMNS, num_warps=4, enable_fp_fusion=False
        )


def _can_be_direct(k_cache: Tensor, strides: tuple[int, ...]) -> bool:
    aligned = strides[2] == 1 and (strides[0] | strides[1] | k_cache.data_ptr()) % 16 == 0
    return has_gluon() and aligned and k_cache.shape[2] in (64, 128) and k_cache.numel() > 0


def _kernel(tiles: tuning.Tiles) -> Any:
    if tiles.stages > 0:
        return score_kernel
    from .kernels.score_sm90 import score_kernel_sm90

    return score_kernel_sm90


def _with_stride(indices: Tensor | Progression) -> tuple[Tensor | int, int]:
    return indices if isinstance(indices, Progression) else (indices, indices.stride(0))


def power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
