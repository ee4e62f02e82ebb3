"""In a row whose keys are all hidden, every weight is 1 / K. This overwrites what the other kernels leave there."""

import triton
import triton.language as tl

from .tiles import View, load_tokens, place_of, store_tokens


@triton.jit(do_not_specialize=["rows", "heads", "sources", "targets", "keys"])
def empty_rows_kernel(
    source: View,
    target: View,
    stops: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    keys: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """From v to the output, or from its gradient to that of v. One program owns one head of one row."""
    BLOCK: tl.constexpr = CONFIG.block_keys
    number, tokens = tl.program_id(0), tl.arange(0, BLOCK)
    place = place_of(number // heads // rows, number // heads % rows, number % heads, rows, heads)
    if tl.load(stops + place.batch_row) == 0:
        total = tl.full([BLOCK, CONFIG.width], 0, tl.float32)
        for first in range(0, sources, BLOCK):
            total += load_tokens(source, place, first, first + tokens < sources, CONFIG).to(tl.float32)
        mean = tl.broadcast_to(tl.sum(total, 0)[None, :] / keys, total.shape)
        for first in range(0, targets, BLOCK):
            store_tokens(target, place, first, first + tokens < targets, mean, CONFIG)
