"""The attention layer of DeepSeek-V3.2 and GLM-5 on our kernels, with the weights of transformers' module.

Keys and values are never expanded. The keys' projection moves to the queries, and the values' follows the attention.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.dispatch import Backend
from .._prepare.rotation import rotate
from ..api_prepare import prepare_keys, prepare_queries
from ..api_sparse import attention_target, indexer_loss, sparse_attention
from ..api_topk import topk
from ._visibility import Visibility
from .deep_gemm import fp8_mqa_logits

_SCORES_AT_ONCE = 1 << 27


class Step(NamedTuple):
    """What a layer is given, beside its hidden states."""

    cos: Tensor
    sin: Tensor
    """`[B * S, R / 2]`."""
    visibility: Visibility
    cache: Any
    interleaved_indexer: bool
    backend: Backend


class _Projections(NamedTuple):
    """The indexer's, with a row for each token."""

    q: Tensor
    k: Tensor
    weights: Tensor


def run_layer(layer: Any, hidden: Tensor, step: Step, indices: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, the selected keys, and the indexer's loss if wanted. A layer without an indexer uses `indices`."""
    batch, tokens = hidden.shape[:2]
    latent_size, plain_size = layer.kv_lora_rank, layer.qk_nope_head_dim
    q_latent = layer.q_a_layernorm(layer.q_a_proj(hidden))
    q = layer.q_b_proj(q_latent).view(batch * tokens, -1, layer.qk_head_dim)
    to_keys, to_values = _expansions(layer, q)
    q_rope = rotate(q[..., plain_size:], step.cos[:, None], step.sin[:, None], interleaved=True)
    q = torch.cat((torch.einsum("mhd,chd->mhc", q[..., :plain_size], to_keys), q_rope), 2)

    compressed = layer.kv_a_proj_with_mqa(hidden).flatten(0, 1)
    k_rope = rotate(compressed[:, latent_size:], step.cos, step.sin, interleaved=True)
    kv = torch.cat((layer.kv_a_layernorm(compressed[:, :latent_size]), k_rope), 1).to(q.dtype)
    if step.cache is not None:
        rows = kv.view(batch, 1, tokens, -1)
        kv = step.cache.update(rows, rows[..., :0], layer.layer_idx)[0].flatten(0, 2)

    wants_loss = step.visibility.wants_loss and layer.indexer is not None
    if layer.indexer is not None:
        with torch.set_grad_enabled(wants_loss and torch.is_grad_enabled()):
            projections = _project(layer.indexer, hidden.detach(), q_latent.detach())
        indices = _select(layer.indexer, projections, batch, step)
    if indices is None:
        raise ValueError(f"layer {layer.layer_idx} shares its indexer, so an earlier layer must have one")

    out, lse = sparse_attention(
        q, kv, indices, layer.scaling, value_size=latent_size, return_lse=True, backend=step.backend
    )
    loss = None
    if wants_loss:
        target = attention_target(q, kv, indices, lse, layer.scaling, backend=step.backend)
        loss = _loss(layer.indexer, projections, indices, target, step)
    return layer.o_proj(torch.einsum("mhc,chd->mhd", out, to_values).reshape(batch, tokens, -1)), indices, loss


def _expansions(layer: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """The matrices from a latent to each head's key and value, as `[C, H, D]`.

    The module is called, because its `weight` is not its matrix if it is quantised, offloaded or has an adapter.
    """
    identity = torch.eye(layer.kv_lora_rank, dtype=like.dtype, device=like.device)
    matrix = layer.kv_b_proj(identity[None]).view(layer.kv_lora_rank, like.shape[1], -1)
    return matrix[..., : layer.qk_nope_head_dim], matrix[..., layer.qk_nope_head_dim :]


def _project(indexer: Any, hidden: Tensor, q_latent: Tensor) -> _Projections:
    q = indexer.wq_b(q_latent).view(-1, indexer.n_heads, indexer.head_dim)
    weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype)).flatten(0, 1).float()
    return _Projections(q, indexer.wk(hidden).flatten(0, 1), weights * (indexer.softmax_scale * indexer.n_heads**-0.5))


@torch.no_grad()
def _select(indexer: Any, projections: _Projections, batch: int, step: Step) -> Tensor:
    """Each query's keys, as rows of the whole batch's `kv`."""
    (queries, size), device, norm = projections.k.shape, projections.k.device, indexer.k_norm
    hadamard = size & (size - 1) == 0  # It needs a power of two, and changes only the rounding.
    options: dict[str, Any] = {"interleaved": step.interleaved_indexer, "hadamard": hadamard, "backend": step.backend}
    q, q_s = prepare_queries(projections.q, projections.weights, step.cos, step.sin, **options)
    # Pages of one key keep each scale beside its key, so the cache can be cropped and reordered like any other.
    packed = torch.empty(queries, 1, 1, size + 4, dtype=torch.uint8, device=device)
    cache = (packed, None, torch.arange(queries, device=device))
    weight, bias = _weight_and_bias(norm, device)
    prepare_keys(projections.k, weight, bias, step.cos, step.sin, *cache, eps=norm.eps, **options)
    packed = packed.view(batch, -1, size + 4)
    if step.cache is not None:
        packed = step.cache.update_indexer(packed, indexer.layer_idx)

    starts, lengths, order, _ = step.visibility
    width, packed = packed.shape[1], packed.flatten(0, 1)
    k, k_s = (x.contiguous() if order is None else x.index_select(0, order) for x in packed.split((size, 4), 1))
    keys, ends = (k.view(torch.float8_e4m3fn), k_s.view(torch.float32)[:, 0]), starts + lengths
    chosen = starts.new_empty((queries, min(indexer.index_topk, width)))
    window = max(_SCORES_AT_ONCE // width, 1)
    for first in range(0, queries, window):
        rows = slice(first, first + window)
        scores = fp8_mqa_logits(q[rows], keys, q_s[rows], starts[rows], ends[rows], False, width, backend=step.backend)
        topk(scores, chosen.shape[1], lengths[rows], out=chosen[rows], backend=step.backend)
        del scores  # Otherwise two windows would be held at once.
    moved = chosen + starts[:, None]
    return (moved if order is None else order[moved]).where(chosen >= 0, -1)


def _weight_and_bias(norm: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    """accelerate loads an offloaded module's parameters only while it is called, and the kernel calls none."""
    offloaded = getattr(getattr(norm, "_hf_hook", None), "weights_map", None)
    if offloaded is None or not norm.weight.is_meta:
        return norm.weight, norm.bias
    return offloaded["weight"].to(device), offloaded["bias"].to(device)


def _loss(indexer: Any, projections: _Projections, indices: Tensor, target: Tensor, step: Step) -> Tensor:
    """The mean over real tokens. It scores without quantising."""
    q = rotate(projections.q, step.cos[:, None], step.sin[:, None], step.interleaved_indexer)
    k = rotate(indexer.k_norm(projections.k), step.cos, step.sin, step.interleaved_indexer).to(q.dtype)
    losses = indexer_loss(q, k, projections.weights, indices, target, backend=step.backend)
    return losses.sum() / step.visibility.lengths.count_nonzero().clamp(min=1)
