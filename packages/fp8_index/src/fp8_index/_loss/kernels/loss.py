"""loss = sum of p (log p - log softmax(scores)), where p is the target over its sum. One program owns a query.

Each of a tile's places keeps sums of its own, so the loop has no exchange between warps.
"""

import triton
import triton.language as tl

from ..._common.attention.softmax import NO_LOGIT
from ..._sparse.kernels.operands import UNSPECIALIZED, Table, View, in_pool, load_columns, load_indices
from .scores import STATISTICS, load_query, score_keys


@triton.jit(do_not_specialize=UNSPECIALIZED)
def loss_kernel(
    q: View,
    k: View,
    weights: Table,
    indices: Table,
    target: Table,
    statistics: tl.tensor,
    loss: tl.tensor,
    pool_rows: tl.tensor,
    picks: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    STEP: tl.constexpr = CONFIG.block_keys
    query, places = tl.program_id(0).to(tl.int64), tl.arange(0, STEP)
    queries, head_weights = load_query(q, weights, query, CONFIG)
    zeros = tl.full([STEP], 0, tl.float32)
    maxima, sums, totals, gaps = zeros + NO_LOGIT, zeros, zeros, zeros
    next_slots = load_indices(indices, query, places, picks)  # A step ahead, as in sparse attention.
    for first in range(0, picks, STEP):
        slots, next_slots = next_slots, load_indices(indices, query, first + STEP + places, picks)
        live = in_pool(slots, pool_rows)
        shares = load_columns(target, query, first + places, live, 0.0).to(tl.float32)
        scores = tl.where(live, score_keys(k, slots, live, queries, head_weights, CONFIG)[2], float("-inf"))
        new_maxima = tl.maximum(maxima, scores)
        maxima, sums = new_maxima, sums * tl.exp(maxima - new_maxima) + tl.exp(scores - new_maxima)
        totals += shares
        gaps += tl.where(shares == 0, 0.0, shares * (tl.log(shares) - scores))
    row_max, total = tl.max(maxima, 0), tl.sum(totals, 0)
    row_sum = tl.sum(sums * tl.exp(maxima - row_max), 0)
    result = (tl.sum(gaps, 0) / total + row_max) + (tl.log(row_sum) - tl.log(total))
    tl.store(loss + query, tl.where(total == 0, 0.0, result))
    tl.store(statistics + query * STATISTICS, row_max)
    tl.store(statistics + query * STATISTICS + 1, row_sum)
    tl.store(statistics + query * STATISTICS + 2, total)
