# A copy of shared/src/kernel_shared/copied/attention/tiles.py. Edit that file and run `nox -s sync`.
"""How the attention kernels find and move tiles of a `[B, T, H, D]` tensor.

A *view* is the pair (pointer, strides). `SPEC` is a `_views.Spec`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# Where a running maximum starts: below any logit, but finite, so that a row with nothing in a tile gives no NaN.
NO_LOGIT = tl.constexpr(-3e38)
# A sum of weights within this factor of 1 leaves 2^47 of float32's range on either side for the values.
SAFE_WEIGHT = tl.constexpr(2.0**80)


class Head(NamedTuple):
    """The `[T, D]` matrix of one head, from row `origin` on."""

    pointer: tl.tensor
    stride_token: tl.tensor
    stride_feature: tl.tensor
    batch: tl.tensor
    head: tl.tensor
    origin: tl.tensor


@triton.jit
def _aligned(stride: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    # The value is unchanged, but Triton alone detects only multiples of 16, and would not vectorise a head size of 72.
    return tl.cast(stride, tl.int64) // SPEC.alignment * SPEC.alignment


@triton.jit
def head_of(view: tl.tuple, batch: tl.tensor, head: tl.tensor, origin: tl.tensor, SPEC: tl.constexpr) -> Head:
    strides = view[1]
    stride_token = _aligned(strides[1], SPEC)
    pointer = view[0] + batch * _aligned(strides[0], SPEC) + head * _aligned(strides[2], SPEC) + origin * stride_token
    return Head(pointer, stride_token, tl.cast(strides[3], tl.int64), batch, head, origin)


@triton.jit
def _addresses(
    head: Head, start: tl.tensor, live: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    features = tl.arange(0, WIDTH)[None, :]
    offsets = tl.arange(0, live.shape[0])[:, None] * head.stride_token + features * head.stride_feature
    mask = live[:, None]
    if SIZE < WIDTH:
        mask &= features < SIZE
    return head.pointer + start * head.stride_token + offsets, mask


@triton.jit
def load_rows(head: Head, start: tl.tensor, live: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Rows `start` onwards, padded to WIDTH features. A row that is not `live` is not read, and comes back zero."""
    pointers, mask = _addresses(head, start, live, SIZE, WIDTH)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def load_whole_tile(
    head: Head,
    descriptor: tl.tensor_descriptor | None,
    start: tl.tensor,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """ROWS rows that are all real, through the TMA unit if there is a descriptor."""
    if descriptor is None:
        tile = load_rows(head, start, tl.full([ROWS], True, tl.int1), SIZE, WIDTH)
    else:
        tile = descriptor.load([head.batch, head.head, head.origin + start, 0]).reshape(ROWS, WIDTH)
    return tile


@triton.jit
def store_rows(head: Head, start: tl.tensor, live: tl.tensor, tile: tl.tensor, SIZE: tl.constexpr) -> None:
    pointers, mask = _addresses(head, start, live, SIZE, tile.shape[1])
    tl.store(pointers, tile.to(head.pointer.dtype.element_ty), mask)


@triton.jit
def output_divisor(total: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """The sum of a row's weights, with the largest counted as the matmul saw it, rounded to bf16.

    Otherwise a key that takes all the weight, as an attention sink does, would not give exactly its own value. The
    backward pass subtracts the two, and the difference would swamp the row's gradients.
    """
    return total + (largest.to(tl.bfloat16).to(tl.float32) - largest)


@triton.jit
def assign_work(
    work: tl.tensor, heads: tl.tensor, tiles: tl.tensor, heads_per_wave: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The (batch x head, tile) with the number `work`.

    A wave of heads, whose keys fit in L2 together, goes through tile 0, then tile 1, and so on. With the longest
    tiles numbered first, the GPU ends on short ones.
    """
    first_head = work // (heads_per_wave * tiles) * heads_per_wave
    within_wave = work - first_head * tiles
    wave = tl.minimum(heads_per_wave, heads - first_head)
    return first_head + within_wave % wave, within_wave // wave
