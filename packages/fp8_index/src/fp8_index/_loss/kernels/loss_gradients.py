"""A score's gradient is softmax(scores) - p. One program owns a query, and computes its scores again.

The loss's gradient and the size of the weights are applied after the matmuls, whose float16 operands would underflow.
"""

import triton
import triton.language as tl

from ..._sparse.kernels.key_sums import KeySums, add_to_keys
from ..._sparse.kernels.operands import UNSPECIALIZED, Table, View, in_pool, load_columns, load_indices, store_part
from .scores import STATISTICS, load_query, score_keys

_SMALLEST_NORMAL = tl.constexpr(2.0**-126)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def loss_gradients_kernel(
    q: View,
    k: View,
    weights: Table,
    indices: Table,
    target: Table,
    statistics: tl.tensor,
    grad_loss: tl.tensor,
    grad_q: tl.tensor,
    grad_weights: tl.tensor,
    pool_rows: tl.tensor,
    picks: tl.tensor,
    CONFIG: tl.constexpr,
    sums: KeySums,
) -> None:
    STEP: tl.constexpr = CONFIG.block_keys
    query, places, heads = tl.program_id(0).to(tl.int64), tl.arange(0, STEP), tl.arange(0, CONFIG.block_heads)
    queries, head_weights = load_query(q, weights, query, CONFIG)
    own, features = statistics + query * STATISTICS, tl.arange(0, CONFIG.width)
    row_max, row_sum, total, grad = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(grad_loss + query)
    largest = tl.maximum(tl.max(tl.abs(head_weights), 0), _SMALLEST_NORMAL)
    relative, factor = head_weights / largest, tl.where(total == 0, 0.0, grad * largest)

    of_queries = tl.full([CONFIG.block_heads, CONFIG.width], 0, tl.float32)
    of_weights = tl.full([STEP, CONFIG.block_heads], 0, tl.float32)
    next_slots = load_indices(indices, query, places, picks)  # A step ahead, as in sparse attention.
    for first in range(0, tl.where(total == 0, 0, picks), STEP):
        slots, next_slots = next_slots, load_indices(indices, query, first + STEP + places, picks)
        live = in_pool(slots, pool_rows)
        shares = load_columns(target, query, first + places, live, 0.0).to(tl.float32)
        keys, products, scores = score_keys(k, slots, live, queries, head_weights, CONFIG)
        grad_scores = tl.where(live, tl.exp(scores - row_max) / row_sum - shares / total, 0.0)[:, None]
        of_weights += grad_scores * products
        grad_products = tl.where(products <= 0, 0.0, grad_scores * relative[None, :]).to(keys.dtype)
        of_queries = tl.dot(grad_products.T, keys, of_queries)
        add_to_keys(sums, slots, live, tl.dot(grad_products, queries) * factor, features, CONFIG.size, CONFIG.size)
    rows, exists = query * CONFIG.heads + heads, heads < CONFIG.heads
    store_part(grad_q + rows * CONFIG.size, exists, of_queries * factor, CONFIG.size)
    tl.store(grad_weights + rows, tl.where(total == 0, 0.0, tl.sum(of_weights, 0) * grad), exists)
