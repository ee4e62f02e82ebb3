"""What transformers builds once per forward pass, and hands to every attention layer as its mask."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class PaddedAttnMask:
    """Not a tensor, so that a model which does its own arithmetic on the mask fails instead of losing causality."""

    shape: tuple[int, int, int, int]
    """Of the dense mask that this stands for."""
    causal: bool
    real_keys: Tensor | None
    """`[B, Sk]`, after `live_keys` has been applied."""
    live_keys: int | Tensor | None = None
    """Of a partly filled static cache, the slots to read so that the last key belongs to the last query: how many,
    or their order if that count lives on the device."""
    refusal: str | None = None
    """Why the kernel cannot follow this pattern. Raised on use, since some models build masks that no layer reads."""

    # With a static cache, `generate` builds the mask and the model builds it again. This tells both that it is done.
    ndim = 4

    def select(self, cached: Tensor) -> Tensor:
        """Apply `live_keys` to keys or values `[B, H, Sk, D]`."""
        if isinstance(self.live_keys, Tensor):
            return cached.index_select(2, self.live_keys.to(cached.device))
        return cached if self.live_keys is None else cached[:, :, : self.live_keys]


def build_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Any],
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | PaddedAttnMask | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: object,
) -> PaddedAttnMask:
    """The entry in `AttentionMaskInterface`. The offsets are the positions of the first query and the first key."""
    # torch.compile cannot import from the lazy top-level module.
    from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, sdpa_mask

    if isinstance(attention_mask, PaddedAttnMask):
        return attention_mask
    shape = (batch_size, 1, q_length, kv_length)
    if attention_mask is not None and attention_mask.ndim != 2:
        raise ValueError(f"attention_mask must be [B, Sk] or [B, 1, 1, Sk], got {list(attention_mask.shape)}")

    # The `allow_` flags are transformers' promise that it has laid nothing but a window over the plain pattern.
    plain_causal = mask_function is causal_mask_function
    plain_bidirectional = mask_function is bidirectional_mask_function
    if q_length == 1 and not plain_bidirectional and not (plain_causal and isinstance(q_offset, int)):
        # For one query, any pattern at all is a mask of keys.
        dense = sdpa_mask(
            batch_size=batch_size,
            q_length=1,
            kv_length=kv_length,
            q_offset=q_offset,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=device,
        )
        return PaddedAttnMask(shape, False, dense[:, 0, 0])
    if local_size is not None and (allow_is_causal_skip or allow_is_bidirectional_skip):
        tokens = kv_offset + kv_length
        if not isinstance(q_offset, Tensor):  # Reading a tensor would stall the host.
            tokens = q_offset + q_length if allow_is_causal_skip else max(q_offset + q_length, tokens)
        if tokens > local_size:
            refusal = (
                f"padded_attn has no sliding window or chunked attention, and {tokens} tokens exceed this model's "
                f"window of {local_size}; use attn_implementation='sdpa'"
            )
            return PaddedAttnMask(shape, False, None, refusal=refusal)
        plain_causal, plain_bidirectional = allow_is_causal_skip, allow_is_bidirectional_skip
    if not plain_causal and not plain_bidirectional:
        refusal = (
            "padded_attn takes padding with causal or bidirectional attention, but this call lays another pattern over "
            "it: packed position_ids, blocks of tokens, or a mask function. Under torch.compile, transformers assumes "
            "packing unless an attention_mask is passed"
        )
        return PaddedAttnMask(shape, False, None, refusal=refusal)

    real = attention_mask
    if real is not None:
        # A static cache has more slots than the mask has columns.
        real = torch.nn.functional.pad(real, (0, max(kv_offset + kv_length - real.shape[1], 0)))
        real = real[:, kv_offset : kv_offset + kv_length].expand(batch_size, -1)
    if plain_bidirectional:
        return PaddedAttnMask(shape, False, real)
    return _causal_mask(shape, real, q_offset + q_length - kv_offset)


def _causal_mask(shape: tuple[int, int, int, int], real: Tensor | None, live: int | Tensor) -> PaddedAttnMask:
    """`live` counts the keys up to the last query's own."""
    batch, _, queries, keys = shape
    if isinstance(live, Tensor):
        # Slicing would need the count on the host, so rotate the empty slots to the front and hide them.
        order = (torch.arange(keys, device=live.device) + live) % keys
        filled = (order < live).expand(batch, -1)
        return PaddedAttnMask(shape, True, filled if real is None else filled & real[:, order], order)
    if live > keys:
        raise ValueError(f"causal attention up to token {live} needs that many keys, but the cache or mask has {keys}")
    return PaddedAttnMask(shape, queries > 1, None if real is None else real[:, :live], None if live == keys else live)
