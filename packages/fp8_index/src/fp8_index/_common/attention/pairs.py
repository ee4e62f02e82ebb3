# A copy of shared/src/kernel_shared/copied/attention/pairs.py. Edit that file and run `nox -s sync`.
"""What a call can hold for each pair of a query and a key: a bias, and whether dropout keeps its weight."""

from typing import NamedTuple

import triton
import triton.language as tl


class Pairs(NamedTuple):
    """Those of one tile. The fields broadcast to it, whichever side lies on its rows."""

    batch: tl.tensor
    heads: tl.tensor
    queries: tl.tensor
    keys: tl.tensor


class Bias(NamedTuple):
    pointer: tl.tensor
    batch_stride: tl.tensor
    head_stride: tl.tensor
    query_stride: tl.tensor
    key_stride: tl.tensor
    queries: tl.tensor
    keys: tl.tensor
    """In a tuple, Triton notices a multiple of 16, and then reads the bias in vectors despite its mask."""


class Dropout(NamedTuple):
    noise: tl.tensor
    """int32. A batch row has a word for each key, and then for each query of each head, padded to whole tiles."""
    batch_stride: tl.tensor
    first_query: tl.tensor
    head_stride: tl.tensor
    threshold: tl.tensor
    rescale: tl.tensor
    """For the weights that are kept. The kernels apply it to their sums."""


@triton.jit
def load_bias(bias: Bias | None, pairs: Pairs, CONFIG: tl.constexpr) -> tl.tensor:
    """In its own dtype, so that nothing waits for it yet. Without a bias the result means nothing."""
    tile = 0.0
    if bias is not None:
        pointers = bias.pointer + pairs.batch.to(tl.int64) * bias.batch_stride
        pointers += pairs.heads.to(tl.int64) * bias.head_stride + pairs.queries.to(tl.int64) * bias.query_stride
        pointers += pairs.keys.to(tl.int64) * (1 if CONFIG.bias_keys_adjacent else bias.key_stride)
        tile = tl.load(pointers, (pairs.queries < bias.queries) & (pairs.keys < bias.keys), 0)
    return tile


@triton.jit
def drop(tile: tl.tensor, dropout: Dropout | None, pairs: Pairs) -> tl.tensor:
    """Zeros where the product of the two words of noise, each made odd, falls below the threshold."""
    if dropout is not None:
        noise = dropout.noise + pairs.batch.to(tl.int64) * dropout.batch_stride
        of_heads = noise + dropout.first_query + pairs.heads.to(tl.int64) * dropout.head_stride
        products = (tl.load(of_heads + pairs.queries) | 1) * (tl.load(noise + pairs.keys) | 1)
        tile = tl.where(products >= dropout.threshold, tile, 0.0)
    return tile


@triton.jit
def rescale_kept(values: tl.tensor, dropout: Dropout | None) -> tl.tensor:
    if dropout is not None:
        values *= dropout.rescale
    return values
