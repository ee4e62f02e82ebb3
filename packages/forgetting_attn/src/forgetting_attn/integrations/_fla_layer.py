"""The `forward` method that `fla.patch()` installs.

Swapping the two functions that fla's method calls would not do. It never passes them the window, and it waits for the
GPU to unpad the batch.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from .._common.arguments import check_shape, check_tensor
from .._common.dispatch import needs_grad
from ..api import forgetting_attn_decode, parallel_forgetting_attn


def forward(
    self: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    past_key_values: Any = None,
    output_attentions: bool = False,
    use_cache: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, None, Any]:
    """As in fla, a cache is used whenever one is given, and a model may pass keywords that are meant for others."""
    # The second name is that of transformers' flattening collator.
    packing = "cu_seqlens" if kwargs.get("cu_seqlens") is not None else "cu_seq_lens_q"
    cu_seqlens = kwargs.get(packing)
    cached = _count_cached(self, past_key_values)
    # All refusals come before the cache changes.
    if cu_seqlens is not None and (attention_mask is not None or past_key_values is not None):
        raise ValueError(
            f"{packing} cannot be combined with attention_mask or past_key_values; call a model with use_cache=False"
        )
    _check(self, hidden_states, attention_mask, cached, output_attentions)

    q, k, v = (project(hidden_states) for project in (self.q_proj, self.k_proj, self.v_proj))
    if self.qk_norm:
        q, k = self.q_norm(q), self.k_norm(k)
    g = logsigmoid(self.f_proj(hidden_states).float())
    if past_key_values is not None:
        window = {"window_size": self.window_size}
        state = past_key_values.update(
            attn_state=(k, v, g), layer_idx=self.layer_idx, offset=q.shape[1], cache_kwargs=window
        )
        if cached:  # Otherwise the cache may already have dropped keys that the prompt's early queries see.
            k, v, g = state["attn_state"]
    q, k, v = (x.unflatten(2, (-1, self.head_dim)) for x in (q, k, v))

    if attention_mask is not None:
        out = _attend_masked(q, k, v, g, attention_mask[:, -k.shape[1] :] != 0, self.window_size)
    elif cu_seqlens is not None:
        out = parallel_forgetting_attn(q, k, v, g, window_size=self.window_size, cu_seqlens=cu_seqlens)
    else:
        out = _attend(q, k, v, g, None, self.window_size)
    out = out.flatten(2)
    if self.use_output_gate:
        out = out * self.g_proj(hidden_states).sigmoid()
    return self.o_proj(out), None, past_key_values


def _count_cached(layer: Any, cache: Any) -> int:
    if cache is None:
        return 0
    if layer.layer_idx is None:
        raise ValueError("a layer needs a layer_idx to use past_key_values, got None")
    return cache.get_seq_length(layer.layer_idx)


def _check(layer: Any, hidden_states: Tensor, mask: Tensor | None, cached: int, output_attentions: bool) -> None:
    check_shape("hidden_states", hidden_states, "B, T, hidden_size", (None, None, layer.hidden_size))
    batch, tokens, _ = hidden_states.shape
    if output_attentions:
        raise ValueError("output_attentions must be False, since the kernels never form the attention weights")
    if cached and tokens > 1 and layer.window_size is not None:
        raise ValueError(f"a cache with a window_size takes one token at a time after the prompt, got {tokens}")
    if mask is not None:
        check_tensor("attention_mask", mask, device=hidden_states.device)
        check_shape("attention_mask", mask, "B, T", (batch, None))
        keys = cached + tokens if layer.window_size is None else max(min(cached + tokens, layer.window_size), tokens)
        if mask.shape[1] < keys:
            raise ValueError(f"attention_mask must cover all {keys} cached and new tokens, got {mask.shape[1]}")


def _attend(q: Tensor, k: Tensor, v: Tensor, g: Tensor, seq_start: Tensor | None, window_size: int | None) -> Tensor:
    if q.shape[1] != 1 or needs_grad(q, k, v, g):
        return parallel_forgetting_attn(q, k, v, g, window_size=window_size, seq_start=seq_start)
    lengths = torch.full((q.shape[0],), k.shape[1], device=q.device)
    return forgetting_attn_decode(q, k, v, g, lengths, window_size=window_size, seq_start=seq_start)


def _attend_masked(q: Tensor, k: Tensor, v: Tensor, g: Tensor, real: Tensor, window_size: int | None) -> Tensor:
    """Attend as if the hidden tokens were not there. Sorting them to the front makes any mask a left padding."""
    real_queries = real[:, k.shape[1] - q.shape[1] :]
    key_order, query_order = (mask.to(torch.uint8).argsort(dim=1, stable=True) for mask in (real, real_queries))
    k, v, g = (_reorder(x, key_order) for x in (k, v, g))
    out = _attend(_reorder(q, query_order), k, v, g, (~real).sum(1), window_size)
    return _reorder(out, query_order.argsort(dim=1)).where(real_queries[..., None, None], 0)


def _reorder(tokens: Tensor, order: Tensor) -> Tensor:
    rows = tokens.flatten(2)
    return rows.gather(1, order[..., None].expand_as(rows)).view(tokens.shape)
