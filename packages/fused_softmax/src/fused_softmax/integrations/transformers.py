"""Hugging Face transformers: `patch_esmfold()` makes ESMFold's triangle and sequence attention use the kernels.

Triangle attention is `pair_bias_attention`. Sequence attention returns its weights, so it stores its logits and calls
`fused_softmax`, as does any call that `pair_bias_attention` cannot take.

A training step on a short protein waits for the host, so that path also dispatches fewer operators than the originals
do. It merges the batch axes with the heads once and calls `bmm`, where `matmul` would expand and reshape each operand.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._common.dispatch import needs_grad
from .._pair_bias.checks import LARGEST_HEAD_SIZE
from .._pair_bias.inputs import sort_biases
from ..api import fused_softmax, pair_bias_attention
from ._patching import Patch

__all__ = ["patch_esmfold", "unpatch_esmfold"]

_esmfold = Patch("transformers")


def patch_esmfold() -> None:
    """Replace `forward` in ESMFold's two attention classes, and so in every model, loaded already or later.

    No parameter or checkpoint changes. Calling it again is harmless.
    """
    module = "transformers.models.esm.modeling_esmfold"
    _esmfold.apply(
        {f"{module}:EsmFoldAttention.forward": _attention, f"{module}:EsmFoldSelfAttention.forward": _self_attention}
    )


def unpatch_esmfold() -> None:
    """Undo `patch_esmfold`. It does nothing if ESMFold is not patched."""
    _esmfold.undo()


def _attention(
    self: Any,
    q_x: Tensor,
    kv_x: Tensor,
    biases: list[Tensor] | None = None,
    use_memory_efficient_kernel: bool = False,
    use_lma: bool = False,
    lma_q_chunk_size: int | None = 1024,
    lma_kv_chunk_size: int | None = 4096,
    use_flash: bool = False,
    flash_mask: Tensor | None = None,
) -> Tensor:
    """`EsmFoldAttention.forward`. As in transformers, the options after `biases` are checked but select nothing."""
    if use_memory_efficient_kernel + use_lma + use_flash > 1:
        raise ValueError("at most one of use_memory_efficient_kernel, use_lma and use_flash may be set")
    if use_flash and biases is not None:
        raise ValueError("biases must be None when use_flash is set")
    if use_lma and (lma_q_chunk_size is None or lma_kv_chunk_size is None):
        raise ValueError("use_lma needs both lma_q_chunk_size and lma_kv_chunk_size")
    batch, heads = q_x.shape[:-2], self.no_heads
    if kv_x.shape[:-2] != batch:
        batch = torch.broadcast_shapes(batch, kv_x.shape[:-2])
        q_x, kv_x = q_x.expand(*batch, -1, -1), kv_x.expand(*batch, -1, -1)
    q, k, v = (_by_head(x, heads) for x in (self.linear_q(q_x), self.linear_k(kv_x), self.linear_v(kv_x)))
    if _fits_pair_bias_attention(q, biases or []):
        attended = pair_bias_attention(q, k, v, biases).transpose(-2, -3)
    else:
        # The original divides a view in place, which autograd undoes with several copies.
        queries, keys, values = (x.flatten(0, -3) for x in (q / math.sqrt(self.c_hidden), k, v))
        attended, _ = _attend(queries, keys, values, (*batch, heads), None, biases or [])
    return self.linear_o(_gated(attended, None if self.linear_g is None else self.sigmoid(self.linear_g(q_x))))


def _self_attention(
    self: Any, x: Tensor, mask: Tensor | None = None, bias: Tensor | None = None, indices: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`EsmFoldSelfAttention.forward`, which makes no use of `indices` either. `bias` is `[B, Q, K, H]`."""
    queries, keys, values = self.proj(x).unflatten(-1, (self.num_heads, 3, -1)).permute(3, 0, 2, 1, 4).flatten(1, 2)
    biases = [] if bias is None else [bias.permute(0, 3, 1, 2)]
    attended, weights = _attend(queries * self.rescale_factor, keys, values, (x.shape[0], self.num_heads), mask, biases)
    gate = torch.sigmoid(self.g_proj(x)) if self.gated else None
    return self.o_proj(_gated(attended, gate)), weights.permute(0, 3, 1, 2)


def _by_head(x: Tensor, heads: int) -> Tensor:
    """A view of `[..., L, H * C]` as `[..., H, L, C]`."""
    return x.unflatten(-1, (heads, -1)).transpose(-2, -3)


def _fits_pair_bias_attention(q: Tensor, biases: Sequence[Tensor]) -> bool:
    """A chunk of one protein does. In a chunk of a batch, `chunk_layer` has copied the pair bias for every row."""
    if q.ndim < 4 or q.shape[-1] > LARGEST_HEAD_SIZE or len(biases) > 2:
        return False
    pair_bias, mask_bias = sort_biases(biases)
    if pair_bias is not None and math.prod(pair_bias.shape[-4:-3]) != 1:
        return False
    return mask_bias is None or (math.prod(mask_bias.shape[-3:-1]) == 1 and not needs_grad(mask_bias))


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, batch: tuple[int, ...], mask: Tensor | None, biases: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """The result `[..., Q, H, C]` and the weights `[..., H, Q, K]`. The inputs' first axis is `batch` merged."""
    weights = _weights(torch.bmm(queries, keys.mT).unflatten(0, batch), mask, biases)
    return torch.bmm(weights.flatten(0, -3), values).unflatten(0, batch).transpose(-2, -3), weights


def _gated(attended: Tensor, gate: Tensor | None) -> Tensor:
    """`[..., Q, H * C]`. A product is laid out as its first factor is, so with the gate first nothing is copied."""
    return (attended if gate is None else gate.view(attended.shape) * attended).flatten(-2)


def _weights(logits: Tensor, mask: Tensor | None, biases: Sequence[Tensor]) -> Tensor:
    """The softmax of `logits`, which are overwritten unless a gradient is needed."""
    for bias in biases[:-2]:
        logits += bias
    # The kernel reads a shared bias many times, so a small copy with dense rows repays itself.
    last_two = [bias.contiguous() if bias.numel() < logits.numel() else bias for bias in biases[-2:]]
    return fused_softmax(logits, mask, last_two, out=None if needs_grad(logits, *last_two) else logits)
