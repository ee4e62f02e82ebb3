"""Appending in plain PyTorch."""

import torch
from torch import Tensor

from .._common.attention.decode.reference import capacity


@torch.no_grad()
def append(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, cache_seqlens: Tensor, block_table: Tensor | None
) -> None:
    (batch, tokens), (pages, page_size), size = k.shape[:2], k_cache.shape[:2], capacity(k_cache, block_table)
    if k.numel() == 0 or pages == 0 or size == 0:
        return
    table = torch.arange(batch, device=k.device)[:, None] if block_table is None else block_table
    wanted = cache_seqlens[:, None] + torch.arange(tokens, device=k.device)
    position = wanted.clamp(0, size - 1)
    page, row = table.gather(1, position // page_size).flatten(), (position % page_size).flatten()
    fits = (position == wanted).flatten() & (page >= 0) & (page < pages)
    # Leaving out the other tokens would take a sync. So each repeats a real write, or else rewrites one row as it is.
    token, any_fits = torch.arange(batch * tokens, device=k.device).where(fits, fits.int().argmax()), fits.any()
    page, row = page[token].where(any_fits, 0), row[token].where(any_fits, 0)
    for new, cache in ((k, k_cache), (v, v_cache)):
        cache[page, row] = new.flatten(0, 1)[token].where(any_fits, cache[0, 0])
