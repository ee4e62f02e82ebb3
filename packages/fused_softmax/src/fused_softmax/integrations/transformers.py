"""Hugging Face transformers: `patch_esmfold()` makes ESMFold's triangle and sequence attention use the kernel.

A training step on a short protein waits for the host, so these methods also dispatch fewer operators than the originals
do. They merge the batch axes with the heads once and call `bmm`, where `matmul` would expand and reshape each operand.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._common.dispatch import needs_grad
from ..api import fused_softmax

__all__ = ["patch_esmfold", "unpatch_esmfold"]

_originals: dict[Any, Callable[..., Any]] = {}


def patch_esmfold() -> None:
    """Replace `forward` in ESMFold's two attention classes, and so in every model, loaded already or later.

    No parameter or checkpoint changes. Calling it again is harmless.
    """
    import transformers
    from transformers.models.esm import modeling_esmfold

    replacements: dict[Any, Callable[..., Any]] = {
        modeling_esmfold.EsmFoldAttention: _attention,
        modeling_esmfold.EsmFoldSelfAttention: _self_attention,
    }
    for owner, forward in replacements.items():
        expected, found = (list(inspect.signature(each).parameters) for each in (forward, owner.forward))
        if found != expected:
            raise RuntimeError(
                f"{owner.__name__}.forward must take {expected}, but in transformers {transformers.__version__} it "
                f"takes {found}; nothing was patched"
            )
    for owner, forward in replacements.items():
        _originals.setdefault(owner, owner.forward)
        owner.forward = forward


def unpatch_esmfold() -> None:
    """Undo `patch_esmfold`. It does nothing if ESMFold is not patched."""
    while _originals:
        owner, forward = _originals.popitem()
        owner.forward = forward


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
    # The original divides a view in place, which autograd undoes with several copies.
    queries = _by_head(self.linear_q(q_x) / math.sqrt(self.c_hidden), heads)
    keys, values = _by_head(self.linear_k(kv_x), heads), _by_head(self.linear_v(kv_x), heads)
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
    """`[..., L, H * C]` as `[... * H, L, C]`."""
    return x.unflatten(-1, (heads, -1)).transpose(-2, -3).flatten(0, -3)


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
