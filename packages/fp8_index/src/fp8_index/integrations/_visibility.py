"""Which keys each token of a transformers batch sees, in memory linear in the length."""

from typing import NamedTuple

import torch
from torch import Tensor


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
    tokens: Tensor, cached: int, mask: Tensor | None, position_ids: Tensor | None, wants_loss: bool
) -> Visibility:
    """`tokens` is `[B, S, ...]`, and follows `cached` others in each row."""
    batch, keys, device = tokens.shape[0], cached + tokens.shape[1], tokens.device
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == (batch, keys)):
        got = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(f"attention_mask must have shape [batch, cached + new tokens] = [{batch}, {keys}], got {got}")
    real = torch.ones(batch, keys, dtype=torch.bool, device=device) if mask is None else mask.to(device, torch.bool)
    ends, is_query = real.cumsum(1)[:, cached:], real[:, cached:]

    starts = torch.zeros_like(ends)
    if position_ids is not None:
        position_ids = position_ids.to(device)
        goes_back = (position_ids[:, 1:] <= position_ids[:, :-1]) & is_query[:, :-1]
        begins_document = is_query & ((position_ids == 0) | torch.nn.functional.pad(goes_back, (1, 0)))
        starts = (ends - 1).where(begins_document, 0).cummax(1).values

    row_starts = torch.arange(batch, device=device)[:, None] * keys
    order = None if mask is None else (real.byte().argsort(dim=1, descending=True, stable=True) + row_starts)
    return Visibility(
        (starts + row_starts).flatten().int(),
        (ends - starts).where(is_query, 0).flatten().int(),
        None if order is None else order.flatten().int(),
        wants_loss,
    )
