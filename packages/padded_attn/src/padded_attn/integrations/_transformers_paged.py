"""Attention for transformers' continuous batching, whose batch is one row of packed requests and whose cache is paged.

| The step                                  | The keys are read                                              |
| ----------------------------------------- | -------------------------------------------------------------- |
| Has one token for each request            | In place, through transformers' block table                    |
| Has prompts too, and some cached tokens   | In place, through a table that is taken from `read_index`      |
| Has no cached tokens                      | From the arguments                                             |
| Is in a sliding layer                     | From a copy, since new tokens overwrite ones that they see     |

Under CUDA graphs a batch is padded with empty requests, and with tokens that belong to none.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._append.call import append
from .._common.sizes import ceil_div
from ..api import packed_attention, paged_attention
from ._transformers_fallback import beyond_the_kernels

_NO_WINDOW = 1
"""The window that the cache lists for a layer of full attention."""
_REFUSED = ("position_bias", "indices", "block_indices")


def attend_to_paged_cache(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    cache: Any = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Takes `[1, H, T, D]` and returns `[1, T, H, D]`. Models forward all their keywords, so unknown ones must pass."""
    if cache is None:
        raise ValueError(
            f"'paged|padded_attn' needs the cache of generate_batch, but {type(module).__name__} got none; "
            "'padded_attn' serves both generate_batch and plain calls"
        )
    _refuse_what_cannot_run(module, query, value, attention_mask, dropout, keywords)
    layer, value_size = module.layer_idx, value.shape[3]
    if value_size < cache.head_dim:  # The cache has one size for both.
        value = pad(value, (0, cache.head_dim - value_size))
    # Only the cache knows every model's window. It stands in for the mask, which overrides `sliding_window`.
    group, window = cache.layer_index_to_group_indices[layer][0], cache.sliding_windows[layer]
    cu_seqlens_q, cu_seqlens_k, longest = keywords["cu_seq_lens_q"], keywords["cu_seq_lens_k"], keywords["max_seqlen_k"]
    if isinstance(cu_seqlens_k, dict):
        kind = "full_attention" if window == _NO_WINDOW else "sliding_attention"
        cu_seqlens_k, longest = cu_seqlens_k[kind], longest[kind]
    block_table, read_index, write_index = keywords.get("block_table"), keywords["read_index"], keywords["write_index"]
    q = query[0].transpose(0, 1)
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux}

    if block_table is not None:
        caches, table, lengths = _as_pages(cache, layer, cache.block_size), block_table[group], cu_seqlens_k.diff()
        # An empty request's token gets position -1, and is dropped.
        append(key.permute(2, 0, 1, 3), value.permute(2, 0, 1, 3), *caches, lengths - 1, table)
        out = paged_attention(q[:, None], *caches, table, lengths, **options)[:, 0]
    elif window == _NO_WINDOW and read_index[group].numel() > 0:
        cache.update(key, value, layer, [rows[:0] for rows in read_index], write_index)  # This only writes.
        page_size = _page_size(cache.block_size)
        table = _table_of(read_index[group], cu_seqlens_k, longest, page_size)
        caches = _as_pages(cache, layer, page_size)
        out = paged_attention(q, *caches, table, cu_seqlens_k.diff(), cu_seqlens_q=cu_seqlens_q, **options)
    else:
        k, v = cache.update(key, value, layer, read_index, write_index)
        sides = None if window == _NO_WINDOW else (window - 1, 0)
        out = packed_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, causal=True, window=sides, **options)
    return out[None, ..., :value_size].contiguous(), None


def _refuse_what_cannot_run(
    module: Any, query: Tensor, value: Tensor, mask: Tensor | None, dropout: float, keywords: dict[str, Any]
) -> None:
    causal = keywords.get("is_causal")
    present = {
        "an attention_mask of its own": mask is not None,
        "dropout": dropout != 0,
        "is_causal=False": not (getattr(module, "is_causal", True) if causal is None else causal),
        "output_attentions": keywords.get("output_attentions"),
        **{name: keywords.get(name) is not None for name in _REFUSED},
    }
    for obstacle in (beyond_the_kernels(query, value), *[name for name in present if present[name]]):
        if obstacle is not None:
            raise NotImplementedError(
                f"padded_attn cannot run generate_batch with {obstacle}, which {type(module).__name__} has"
            )


def _page_size(block_size: int) -> int:
    """The largest power of two that divides it, since the kernels take no other pages."""
    return max([1 << bits for bits in range(31) if block_size % (1 << bits) == 0])


def _as_pages(cache: Any, layer: int, page_size: int) -> tuple[Tensor, Tensor]:
    slot = cache.layer_index_to_group_indices[layer][1]
    return cache.key_cache[slot].unflatten(0, (-1, page_size)), cache.value_cache[slot].unflatten(0, (-1, page_size))


def _table_of(read_index: Tensor, cu_seqlens_k: Tensor, longest: int, page_size: int) -> Tensor:
    """`read_index` lists the cache's row for each token of each request, and a request begins at the start of a block.

    Entries beyond a request's length name the pages of others, but are never read. `longest` is safe in a CUDA graph,
    since transformers rounds it up and keeps a graph for each value.
    """
    page_starts = torch.arange(ceil_div(longest, page_size), device=read_index.device) * page_size
    return read_index[(cu_seqlens_k[:-1, None] + page_starts).clamp(max=read_index.shape[0] - 1)] // page_size


def treat_like_flash_attention(name: str, paged_name: str) -> None:
    """Make continuous batching keep the attention `name`, and hand it block tables. It has no hook for either."""
    try:
        from transformers.generation.continuous_batching import ContinuousBatchingManager, initialization
        from transformers.generation.continuous_batching.continuous_api import ContinuousBatchProcessor

        switch = ContinuousBatchingManager.switch_to_cb_friendly_attn
        limit_block_tables = initialization.ensure_decode_fast_path_is_available
    except (ImportError, AttributeError):  # Nothing else needs them, so `register` goes on in a release without them.
        return
    if getattr(switch, "keeps", None) == name:
        return

    @wraps(switch)
    def switch_or_keep(manager: Any, model: Any) -> None:
        """transformers would move to FlashAttention wherever that is installed."""
        if model.config._attn_implementation == name:
            model.set_attn_implementation(paged_name)
            manager._original_attn_impl = name
        switch(manager, model)

    @wraps(limit_block_tables)
    def limit_or_allow(config: Any, batching: Any, *arguments: Any, **keywords: Any) -> None:
        """Without a table, the host lists every cached token in every step."""
        if config._attn_implementation != paged_name or _page_size(batching.block_size) != batching.block_size:
            limit_block_tables(config, batching, *arguments, **keywords)

    switch_or_keep.keeps = name  # type: ignore[attr-defined]
    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch_or_keep
    initialization.ensure_decode_fast_path_is_available = limit_or_allow
    for clears_buffers in ("__init__", "reset"):
        method = getattr(ContinuousBatchProcessor, clears_buffers)
        setattr(ContinuousBatchProcessor, clears_buffers, _waiting_for_the_gpu(method, paged_name))


def _waiting_for_the_gpu(method: Callable[..., None], paged_name: str) -> Callable[..., None]:
    """transformers clears its buffers on the current stream, and then uses them on others that do not wait for it.

    On a busy GPU, the clearing would land on the first batch. An attention that needs no mask, as ours, is exposed to
    that by default, since transformers then batches asynchronously.
    """

    @wraps(method)
    def waiting(processor: Any, *arguments: Any, **keywords: Any) -> None:
        method(processor, *arguments, **keywords)
        if processor.config._attn_implementation == paged_name and processor.model_device.type == "cuda":
            torch.cuda.current_stream(processor.model_device).synchronize()

    return waiting
