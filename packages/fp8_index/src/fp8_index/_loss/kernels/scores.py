"""score[j] = sum over h of weights[h] relu(q[h] . k[j]), for one query. Keys lie on the tiles' rows."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._sparse.kernels.operands import Table, View, load_columns, load_features, locate_heads, locate_keys
from .. import ops

STATISTICS = tl.constexpr(ops.STATISTICS)


class Config(NamedTuple):
    heads: int
    block_heads: int
    """All of them, padded."""
    block_keys: int
    size: int
    width: int


@triton.jit
def load_query(q: View, weights: Table, query: tl.tensor, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    heads = tl.arange(0, CONFIG.block_heads)
    exists = heads < CONFIG.heads
    tile = load_features(q, locate_heads(q, query, heads), exists, 0, CONFIG.size, CONFIG.width)
    return tile, load_columns(weights, query, heads, exists, 0.0).to(tl.float32)


@triton.jit
def score_keys(
    k: View, slots: tl.tensor, live: tl.tensor, queries: tl.tensor, weights: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The keys, each head's products after the relu, and the scores."""
    keys = load_features(k, locate_keys(k, slots, 0), live, 0, CONFIG.size, CONFIG.width)
    products = tl.maximum(tl.dot(keys, queries.T), 0.0, tl.PropagateNan.ALL)
    return keys, products, tl.sum(products * weights[None, :], 1)
