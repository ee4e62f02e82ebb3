# A copy of shared/src/kernel_shared/copied/attention/decode/merge.py. Edit that file and run `nox -s sync`.
"""Joins the splits that a decoding kernel leaves, and clears the rows that belong to no request."""

import triton
import triton.language as tl

from ..early_start import await_earlier_kernels
from ..logits import LOG2_E
from ..splits import Partials, combine_splits
from .schedule import UNSPECIALIZED, Requests, load_clamped, load_request, pick, result_rows, share_out

_CLEARED = tl.constexpr(512)


@triton.jit
def _fill_outside(requests: Requests, result: tl.tensor, token_size: tl.tensor, value: tl.constexpr) -> None:
    """The tokens before the first request and after the last. All programs share the work."""
    before = load_clamped(requests.cu_seqlens_q, True, requests.queries).to(tl.int64) * token_size
    stop = load_clamped(requests.cu_seqlens_q + requests.batch, True, requests.queries).to(tl.int64) * token_size
    skipped = tl.maximum(stop - before, 0)
    total = requests.queries.to(tl.int64) * token_size - skipped
    program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    for first in range(program.to(tl.int64) * _CLEARED, total, tl.num_programs(0) * tl.num_programs(1) * _CLEARED):
        elements = first + tl.arange(0, _CLEARED)
        tl.store(result + tl.where(elements < before, elements, elements + skipped), value, elements < total)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def merge_kernel(
    out: tl.tensor,
    lse: tl.tensor | None,
    partials: Partials,
    cache_seqlens: tl.tensor,
    seq_start: tl.tensor | None,
    cu_seqlens_q: tl.tensor | None,
    window: tl.tensor | None,
    batch: tl.tensor,
    queries: tl.tensor,
    capacity: tl.tensor,
    start_heads: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    members: tl.constexpr,
    fewest_queries: tl.tensor,
    most_queries: tl.tensor,
    spare_slots: tl.tensor,
    shortest_split: tl.tensor,
    bundle_entries: tl.tensor,
    LANES: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    GATED: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """The programs of a bundle and a block of requests take its split rows in turn.

    This kernel starts only after the decoding kernel has done its own waiting. So the caller's tensors are ready, and
    it finds its first row while that kernel runs.
    """
    requests = Requests(
        *(cache_seqlens, seq_start, cu_seqlens_q, window, batch, queries, capacity, start_heads, heads, group),
        *(members, fewest_queries, most_queries, spare_slots, shortest_split, bundle_entries),
    )
    bundles = heads // members
    bundle, index = tl.program_id(0) % bundles, tl.program_id(0) // bundles
    shares = share_out(requests, tl.program_id(1), bundle, tl.arange(0, LANES), CONFIG.block_queries)
    split_rows = tl.where(shares.splits > 1, shares.rows, 0)
    number, splits, first_entry, row = pick(shares, split_rows, index)
    await_earlier_kernels()
    features = tl.arange(0, CONFIG.value_width)
    while splits > 0:
        request = load_request(requests, number, bundle)
        result, logarithm = combine_splits(
            partials, first_entry + row * splits, splits, features, CONFIG.value_width, BLOCK_SPLITS, GATED
        )
        offset = result_rows(requests, request, row // members, bundle * members + row % members)
        tl.store(out + offset * CONFIG.value_size + features, result, features < CONFIG.value_size)
        if lse is not None:
            tl.store(lse + offset, logarithm * (1 / LOG2_E))
        index += tl.num_programs(0) // bundles
        number, splits, first_entry, row = pick(shares, split_rows, index)
    if cu_seqlens_q is not None:
        _fill_outside(requests, out, heads * CONFIG.value_size, 0.0)
        if lse is not None:
            _fill_outside(requests, lse, heads, float("-inf"))
