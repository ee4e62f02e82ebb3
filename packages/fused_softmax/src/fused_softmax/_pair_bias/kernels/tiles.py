"""What the kernels share: finding tiles, and forming logits and their gradient. `CONFIG` is a `Config`.

The kernels read the bias and the masks as `pack_bias.py` and `pack_mask.py` leave them, so those loads need no bounds.
Logits are natural, and the maximum is subtracted before anything else, so that a huge one leaves no error behind.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..ops import PADDING

LOG2_E = tl.constexpr(1.4426950408889634)
HIDDEN = tl.constexpr(float("-inf"))
# Where a running maximum starts. It is finite, so that a tile with no real key gives no NaN.
LEAST_LOGIT = tl.constexpr(-3.4028234663852886e38)
UNSPECIALIZED = ["rows", "heads", "queries", "keys"]
_PADDING = tl.constexpr(PADDING)


class Config(NamedTuple):
    block_queries: int
    block_keys: int
    size: int
    width: int
    """`size`, padded to one that `tl.dot` takes."""
    alignment: int
    """Divides every stride but that of the features."""
    precision: str
    additive: bool
    """Whether a key that is not hidden can have a mask bias."""
    corrects_delta: bool = False
    """See `_common/cancellation.py`."""
    # The fields of a `Pipeline`, for the Hopper kernels.
    step: int = 0
    stages: int = 0
    registers: int = 0


class View(NamedTuple):
    """Of a tensor `[B, R, H, tokens, D]`."""

    pointer: tl.tensor
    batch_stride: tl.tensor
    row_stride: tl.tensor
    head_stride: tl.tensor
    token_stride: tl.tensor
    feature_stride: tl.tensor


class Place(NamedTuple):
    batch: tl.tensor
    row: tl.tensor
    head: tl.tensor
    batch_row: tl.tensor
    """Its number among the rows of the whole batch."""
    number: tl.tensor
    """Likewise among their heads."""


@triton.jit
def padded(tokens: tl.tensor) -> tl.tensor:
    return tl.cdiv(tokens, _PADDING) * _PADDING


@triton.jit
def place_of(batch: tl.tensor, row: tl.tensor, head: tl.tensor, rows: tl.tensor, heads: tl.tensor) -> Place:
    batch_row = batch.to(tl.int64) * rows + row
    return Place(batch, row, head, batch_row, batch_row * heads + head)


@triton.jit
def find_tile(rows: tl.tensor, heads: tl.tensor, tokens: tl.tensor, BLOCK: tl.constexpr) -> tuple[Place, tl.tensor]:
    """This program's head and tokens. Those that run together read the same row, and the whole bias from L2."""
    tiles = tl.cdiv(tokens, BLOCK)
    number, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * BLOCK
    return place_of(number // heads // rows, number // heads % rows, number % heads, rows, heads), first


@triton.jit
def _offset(index: tl.tensor, stride: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    # The stride is unchanged, but Triton alone detects only multiples of 16, and would not vectorise heads of 8 or 24.
    return tl.cast(index, tl.int64) * tl.cast(stride // CONFIG.alignment * CONFIG.alignment, tl.int64)


@triton.jit
def token_addresses(
    view: View,
    place: Place,
    first: tl.tensor,
    tokens: tl.tensor,
    features: tl.tensor,
    live: tl.tensor,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's pointers and their mask. `tokens` count from `first`."""
    pointer = (
        view.pointer + _offset(place.batch, view.batch_stride, CONFIG) + _offset(place.head, view.head_stride, CONFIG)
    )
    pointer += _offset(place.row, view.row_stride, CONFIG) + _offset(first, view.token_stride, CONFIG)
    mask = live[:, None]
    if CONFIG.size < CONFIG.width:
        mask &= features[None, :] < CONFIG.size
    offsets = _offset(tokens, view.token_stride, CONFIG)[:, None] + features[None, :].to(tl.int64) * view.feature_stride
    return pointer + offsets, mask


@triton.jit
def _addresses(
    view: View, place: Place, first: tl.tensor, live: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    return token_addresses(view, place, first, tl.arange(0, live.shape[0]), tl.arange(0, CONFIG.width), live, CONFIG)


@triton.jit
def load_tokens(view: View, place: Place, first: tl.tensor, live: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """A token that is not `live` is not read, and comes back zero."""
    pointers, mask = _addresses(view, place, first, live, CONFIG)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def store_tokens(
    view: View, place: Place, first: tl.tensor, live: tl.tensor, tile: tl.tensor, CONFIG: tl.constexpr
) -> None:
    pointers, mask = _addresses(view, place, first, live, CONFIG)
    tl.store(pointers, tile.to(view.pointer.dtype.element_ty), mask)


@triton.jit
def load_bias(
    bias: tl.tensor | None,
    place: Place,
    heads: tl.tensor,
    outer: tl.tuple,
    inner: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """`outer` and `inner` are each the tile's first token and the number of tokens, for the packed bias's last axes."""
    tile = tl.full([1, 1], 0, tl.float32)
    if bias is not None:
        length = padded(inner[1])
        start = ((place.batch.to(tl.int64) * heads + place.head) * padded(outer[1]) + outer[0]) * length + inner[0]
        tile = tl.load(bias + start + (tl.arange(0, ROWS)[:, None] * length + tl.arange(0, COLUMNS)[None, :]))
    return tile


@triton.jit
def products(left: tl.tensor, right: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Each token of `left` times each token of `right`."""
    return tl.dot(left, right.T, input_precision=CONFIG.precision)


@triton.jit
def add_product(total: tl.tensor, factors: tl.tensor, tile: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return tl.dot(factors.to(tile.dtype), tile, total, input_precision=CONFIG.precision)


@triton.jit
def form_logits(
    scores: tl.tensor, scale: tl.tensor, bias: tl.tensor, mask_bias: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Those of hidden keys may be anything."""
    bias = bias.to(tl.float32)
    if CONFIG.additive:
        bias += mask_bias
    return tl.fma(scores, scale, bias)


@triton.jit
def store_statistics(
    statistics: tl.tensor,
    place: Place,
    queries: tl.tensor,
    tokens: tl.tensor,
    stop: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
) -> None:
    pointers, live = statistics + place.number * 2 * padded(queries) + tokens, (tokens < queries) & (stop > 0)
    tl.store(pointers, tl.where(live, row_max, 0.0))
    tl.store(pointers + padded(queries), tl.where(live, tl.log2(row_sum), float("inf")))


@triton.jit
def load_statistics(
    statistics: tl.tensor, place: Place, queries: tl.tensor, tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Beyond the last query they give weights of 0."""
    pointers = statistics + place.number * 2 * padded(queries) + tokens
    return tl.load(pointers), tl.load(pointers + padded(queries))


@triton.jit
def recompute_weights(logits: tl.tensor, row_max: tl.tensor, log_sum: tl.tensor) -> tl.tensor:
    return tl.exp2(tl.fma(logits - row_max, LOG2_E, -log_sum))
