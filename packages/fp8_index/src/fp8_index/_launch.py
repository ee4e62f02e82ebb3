"""Grids and launches."""

import torch
from torch import Tensor

from . import _tuning
from ._device import device_info, on_device
from ._kernels.schedule import SETUP_STEPS
from ._kernels.score import score_kernel
from ._kernels.tails import fill_tails_kernel

_NARROWEST_MATMUL = 16
_TAIL_COLUMNS = 4096
_LARGEST_INT32 = (1 << 31) - 1


def score(
    q: Tensor,
    q_s: Tensor,
    k_cache: Tensor,
    k_s_cache: Tensor,
    cu_seqlen_q: Tensor,
    k_seqlens: Tensor,
    block_offset: Tensor,
    max_q_seqlen: int | None,
    causal: bool,
    raw_k_seqlens: Tensor | None,
    compress_ratio: int,
    scores: Tensor,
    row_k_seqlens: Tensor,
) -> None:
    """Write each row's count, and its scores for the keys that it sees. Both outputs are contiguous."""
    rows, heads, head_size = q.shape
    if rows == 0:
        return
    pages, page_size, _ = k_cache.shape
    requests, max_pages = block_offset.shape
    width = scores.shape[1]
    device = device_info(q.device)
    if not device.has_fp8:
        q, k_cache = q.view(torch.uint8), k_cache.view(torch.uint8)
    token_counts = k_seqlens if raw_k_seqlens is None else raw_k_seqlens

    queries = min(max_q_seqlen, rows) if max_q_seqlen else -(-rows // max(requests, 1))
    block_heads = max(_power_of_two(heads), _NARROWEST_MATMUL)
    tiles = _tuning.select_tiles(device, queries * block_heads)
    block_queries = min(_power_of_two(queries), max(tiles.columns // block_heads, 1))
    most_query_tiles = (rows + requests * (block_queries - 1)) // block_queries
    most_steps = most_query_tiles * (SETUP_STEPS.value + -(-width // tiles.keys))
    programs = min(device.multiprocessors * tiles.programs_per_multiprocessor, most_steps // tiles.fewest_steps + 1)
    with on_device(q.device):
        score_kernel[(programs,)](
            (q, *q.stride(), q_s, *q_s.stride()),
            (k_cache, k_s_cache),
            cu_seqlen_q,
            k_seqlens,
            token_counts,
            block_offset,
            (cu_seqlen_q.stride(0), k_seqlens.stride(0), token_counts.stride(0), block_offset.stride(1)),
            block_offset.stride(0),
            scores,
            row_k_seqlens,
            rows,
            width,
            requests,
            pages,
            max_pages,
            int(causal),
            min(compress_ratio, _LARGEST_INT32),
            tiles.fewest_steps,
            # A cache keeps its layout for life, and constant strides fold into the loop's load instructions.
            KEY_STRIDES=k_cache.stride(),
            SCALE_STRIDES=k_s_cache.stride(),
            HEADS=heads,
            HEAD_SIZE=head_size,
            PAGE_SIZE=page_size,
            BLOCK_QUERIES=block_queries,
            BLOCK_HEADS=block_heads,
            BLOCK_KEYS=tiles.keys,
            BLOCK_REQUESTS=tiles.requests,
            STAGES=tiles.stages,
            SPLIT_SUM=tiles.split_sum,
            num_warps=tiles.warps,
            enable_fp_fusion=True,
        )


def fill_tails(scores: Tensor, row_k_seqlens: Tensor) -> None:
    """Write `-inf` to the columns that each row does not see."""
    if scores.numel() == 0:
        return
    rows, width = scores.shape
    with on_device(scores.device):
        fill_tails_kernel[(rows * -(-width // _TAIL_COLUMNS),)](
            scores, row_k_seqlens, width, BLOCK_COLUMNS=_TAIL_COLUMNS, num_warps=4, enable_fp_fusion=False
        )


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
