"""Finds the kernels' options for one of transformers' mask functions, without reading a tensor on the host."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._transformers_mask import PaddedAttnMask, Pattern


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
    allow_is_bidirectional_skip: bool | None = None,
    use_vmap: bool = False,
    config: Any = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **_: object,
) -> PaddedAttnMask:
    """The entry in `AttentionMaskInterface`. The offsets are the positions of the first query and the first key.

    A mask function is opaque, but the other arguments tell how transformers put it together:

    - `use_vmap` is set if it has a part of the model's own.
    - An `allow_` flag promises that nothing but a window or chunks of `local_size` lie over the plain pattern.
    - Only bidirectional masks come with `allow_is_bidirectional_skip`.
    - A causal one may also be cut into documents, by `and_masks`, or widened by blocks, by `or_masks`.
    """
    # torch.compile cannot import from the lazy top-level module.
    from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

    if isinstance(attention_mask, PaddedAttnMask):
        return attention_mask
    shape = (batch_size, 1, q_length, kv_length)
    real = _real_keys(attention_mask, batch_size, kv_offset, kv_length)
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # A static cache advances its own in place.
    spell_out = partial(_spell_out, mask_function, shape, real, q_offset, kv_offset, use_vmap, device)
    # The keys up to the last query's own.
    live = q_offset + q_length - kv_offset

    pattern = None
    if mask_function is bidirectional_mask_function:
        pattern = Pattern(False, real)
    elif mask_function is causal_mask_function and not (q_length == 1 and isinstance(live, Tensor)):
        pattern = _causal(shape, real, live, None)
    elif q_length == 1:
        pattern = _as_mask_of_keys(spell_out(), batch_size)
    elif allow_is_bidirectional_skip and local_size is not None:
        pattern = _bidirectional_window(shape, real, live, local_size)
    elif allow_is_causal_skip or (
        allow_is_bidirectional_skip is None and not use_vmap and getattr(mask_function, "__name__", "") == "and_mask"
    ):
        # A chunk lies within a window of its own size, so the window is right for both.
        pattern = _causal(shape, real, live, local_size)
        chunked = (
            local_size is not None
            and getattr(config, "attention_chunk_size", None) == local_size
            and kv_offset + (kv_length if isinstance(live, Tensor) else live) > local_size
        )
        if chunked or not allow_is_causal_skip:
            if not isinstance(live, Tensor) and live == q_length:
                pattern = pattern._replace(segment_ids=_runs(mask_function, batch_size, kv_offset, q_length, device))
            elif chunked:
                pattern = None  # Segments need as many queries as keys. Documents never follow cached tokens.
    return PaddedAttnMask(spell_out() if pattern is None else pattern, shape, dtype, device, q_offset, spell_out)


def _real_keys(mask: Tensor | None, batch: int, first: int, keys: int) -> Tensor | None:
    if mask is None:
        return None
    if mask.ndim != 2:
        raise ValueError(f"attention_mask must be [B, Sk] or have four axes, got {list(mask.shape)}")
    if first + keys > mask.shape[1]:  # A static cache has more slots than the mask has columns.
        mask = torch.nn.functional.pad(mask, (0, first + keys - mask.shape[1]))
    return mask[:, first : first + keys].bool().expand(batch, -1)


def _causal(shape: tuple[int, int, int, int], real: Tensor | None, live: int | Tensor, window: int | None) -> Pattern:
    batch, _, queries, keys = shape
    # A window that hides nothing is left out, which keeps the call plain.
    left = None if window is None or (keys if isinstance(live, Tensor) else live) <= window else window - 1
    if isinstance(live, Tensor):
        # Slicing would need the count on the host, so rotate the empty slots to the front and hide them.
        order = (torch.arange(keys, device=live.device) + live) % keys
        filled = (order < live).expand(batch, -1)
        return Pattern(True, filled if real is None else filled & real[:, order], left, live_keys=order)
    if live > keys:
        raise ValueError(f"causal attention up to token {live} needs that many keys, but the cache or mask has {keys}")
    causal = True if queries > 1 else False  # noqa: SIM210  # Under torch.compile, a comparison may be symbolic.
    return Pattern(causal, None if real is None else real[:, :live], left, live_keys=None if live == keys else live)


def _bidirectional_window(
    shape: tuple[int, int, int, int], real: Tensor | None, live: int | Tensor, reach: int
) -> Pattern | None:
    if isinstance(live, Tensor):
        return None
    _, _, queries, keys = shape
    # The kernels put the last query at the last key, which is this far beyond where it stands.
    shift = keys - live
    if abs(shift) > reach:
        return None
    left, right = reach + shift, reach - shift
    return Pattern(False, real, left if left < keys - 1 else None, right if right < queries - 1 else None)


def _runs(function: Callable[..., Any], batch: int, first: int, tokens: int, device: torch.device | str) -> Tensor:
    """Segment ids for documents and chunks alike: one begins at each token that does not see the token before it."""
    rows, positions = torch.arange(batch, device=device)[:, None], torch.arange(first, first + tokens, device=device)
    continues = function(rows, rows.new_zeros(()), positions[None], (positions[None] - 1).clamp(min=first))
    return (~continues).expand(batch, tokens).cumsum(1)


def _spell_out(
    function: Callable[..., Any],
    shape: tuple[int, int, int, int],
    real: Tensor | None,
    q_offset: int | Tensor,
    kv_offset: int,
    use_vmap: bool,
    device: torch.device | str,
) -> Pattern:
    from transformers.masking_utils import sdpa_mask

    visible = sdpa_mask(
        batch_size=shape[0],
        q_length=shape[2],
        kv_length=shape[3],
        q_offset=q_offset,
        kv_offset=kv_offset,
        mask_function=function,
        allow_is_causal_skip=False,
        use_vmap=use_vmap,
        device=device,
    )
    return Pattern(False, real, bias=visible)


def _as_mask_of_keys(dense: Pattern, batch: int) -> Pattern:
    """For one query, any pattern at all is a mask of keys."""
    assert dense.bias is not None
    visible = dense.bias[:, 0, 0].expand(batch, -1)
    return Pattern(False, visible if dense.real_keys is None else visible & dense.real_keys)
