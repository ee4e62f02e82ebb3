"""Which keys each token of a transformers batch sees, in memory linear in the length."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._common.arguments import INDICES, check_shape, check_tensor


class Visibility(NamedTuple):
    """Takes the place of the dense mask. With each row's real keys moved to its front, a query sees one range."""

    starts: Tensor
    """For each query, counted over the whole batch."""
    lengths: Tensor
    """For each query. It is 0 for padding."""
    order: Tensor | None
    """Where each key was before the move, or `None` if there is no padding."""
    wants_loss: bool


def find_visibility(
    tokens: Tensor,
    cached: int,
    mask: Tensor | None,
    position_ids: Tensor | None,
    boundaries: Tensor | None,
    wants_loss: bool,
) -> Visibility:
    """`tokens` is `[B, S, ...]`, and follows `cached` others in each row. `boundaries` is `cu_seq_lens_q`."""
    batch, keys, device = tokens.shape[0], cached + tokens.shape[1], tokens.device
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == (batch, keys)):
        got = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(f"attention_mask must have shape [batch, cached + new tokens] = [{batch}, {keys}], got {got}")
    real = torch.ones(batch, keys, dtype=torch.bool, device=device) if mask is None else mask.to(device, torch.bool)
    ends, is_query = real.cumsum(1)[:, cached:], real[:, cached:]

    if boundaries is not None:
        if cached:
            raise NotImplementedError("cu_seq_lens_q cannot follow cached tokens; pass no cache that is already in use")
        begins_document = _beginnings_from_boundaries(boundaries, real)
    elif position_ids is not None and not cached:
        begins_document = _beginnings_from_positions(position_ids, real)
    else:
        begins_document = torch.zeros_like(is_query)
    starts = (ends - is_query.long()).where(begins_document, 0).cummax(1).values

    row_starts = torch.arange(batch, device=device)[:, None] * keys
    order = None if mask is None else (real.byte().argsort(dim=1, descending=True, stable=True) + row_starts)
    return Visibility(
        (starts + row_starts).flatten().int(),
        (ends - starts).where(is_query, 0).flatten().int(),
        None if order is None else order.flatten().int(),
        wants_loss,
    )


def _beginnings_from_boundaries(boundaries: Tensor, real: Tensor) -> Tensor:
    """As in FlashAttention, the boundaries count through the rows of the batch."""
    check_tensor("cu_seq_lens_q", boundaries, INDICES)
    check_shape("cu_seq_lens_q", boundaries, "documents + 1", (None,))
    places = boundaries.to(real.device, torch.int64).clamp(0, real.numel())
    return real.new_zeros(real.numel() + 1).index_fill(0, places, True)[:-1].view(real.shape)


def _beginnings_from_positions(position_ids: Tensor, real: Tensor) -> Tensor:
    """The real tokens whose position is 0, or not above that of the real token before them."""
    positions = position_ids.to(real.device).expand(real.shape)
    last_real = torch.arange(real.shape[1], device=real.device).where(real, 0).cummax(1).values
    previous = positions.gather(1, last_real).roll(1, 1)
    return real & ((positions == 0) | (positions <= previous))
