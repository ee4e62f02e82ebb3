"""How the attention kernels find and move tiles of a `[B, T, H, D]` tensor. `CONFIG` is a `config.Config`."""

from typing import NamedTuple

import triton
import triton.language as tl


class View(NamedTuple):
    pointer: tl.tensor
    batch_stride: tl.tensor
    token_stride: tl.tensor
    head_stride: tl.tensor
    feature_stride: tl.tensor


class Head(NamedTuple):
    """The `[T, D]` matrix of one head, from row `origin` on."""

    pointer: tl.tensor
    token_stride: tl.tensor
    feature_stride: tl.tensor
    batch: tl.tensor
    head: tl.tensor
    origin: tl.tensor


@triton.jit
def _aligned(stride: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    # The value is unchanged, but Triton alone detects only multiples of 16, and would not vectorise a head size of 72.
    return tl.cast(stride, tl.int64) // CONFIG.alignment * CONFIG.alignment


@triton.jit
def head_of(view: View, batch: tl.tensor, head: tl.tensor, origin: tl.tensor, CONFIG: tl.constexpr) -> Head:
    token_stride = _aligned(view.token_stride, CONFIG)
    pointer = view.pointer + batch * _aligned(view.batch_stride, CONFIG) + head * _aligned(view.head_stride, CONFIG)
    return Head(
        pointer + origin * token_stride, token_stride, tl.cast(view.feature_stride, tl.int64), batch, head, origin
    )


@triton.jit
def _addresses(
    head: Head, start: tl.tensor | None, live: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Without a `start`, `head` was made from a head and an origin for each row."""
    tl.static_assert(SIZE <= WIDTH, "a tile must hold whole rows")
    features = tl.arange(0, WIDTH)[None, :]
    mask = live[:, None]
    if SIZE < WIDTH:
        mask &= features < SIZE
    if start is None:
        pointers = head.pointer[:, None] + features * head.feature_stride
    else:
        offsets = tl.arange(0, live.shape[0])[:, None] * head.token_stride + features * head.feature_stride
        pointers = head.pointer + start * head.token_stride + offsets
    return pointers, mask


@triton.jit
def load_rows(
    head: Head, start: tl.tensor | None, live: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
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
def store_rows(head: Head, start: tl.tensor | None, live: tl.tensor, tile: tl.tensor, SIZE: tl.constexpr) -> None:
    pointers, mask = _addresses(head, start, live, SIZE, tile.shape[1])
    tl.store(pointers, tile.to(head.pointer.dtype.element_ty), mask)
