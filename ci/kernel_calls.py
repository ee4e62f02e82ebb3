"""Calls for `compile_kernels.py`. Each function makes a package's typical calls, or enough to use every tile row."""

import importlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_FP8 = torch.float8_e4m3fn
_DTYPES_AND_HEAD_SIZES = list(itertools.product((torch.bfloat16, torch.float32), (64, 128, 256)))


def _leaf(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def _forgetting_attn(package: Any, every_row: bool) -> None:
    for dtype, size in _DTYPES_AND_HEAD_SIZES if every_row else [(torch.bfloat16, 128)]:
        for tokens in (2048, 192) if every_row else (2048,):
            q, k = (_leaf(2, tokens, heads, size, dtype=dtype) for heads in (4, 2))
            package.parallel_forgetting_attn(q, k, k, _leaf(2, tokens, 4)).sum().backward()
        short = torch.zeros(100, dtype=torch.int32)
        package.parallel_forgetting_attn(q[:1], k[:1], k[:1], _leaf(1, tokens, 4), cu_seqlens=short).sum().backward()
        # A large group of query heads makes the tallest tile.
        q, g = torch.empty(2, 1, 128, size, dtype=dtype), torch.empty(2, k.shape[1], 128)
        package.forgetting_attn_decode(q, k.detach(), k.detach(), g, torch.zeros(2, dtype=torch.int32))


def _other_key_layouts(package: Any) -> None:
    """Small heads in small pages, and keys without pages."""
    q, cache, weights = torch.empty(64, 64, 64, dtype=_FP8), torch.empty(8, 16, 64, dtype=_FP8), torch.empty(64, 64)
    counts = torch.zeros(64, dtype=torch.int64)
    package.fp8_index(q, weights, cache, torch.empty(8, 16), counts[:2], counts[:1], counts[None])
    deep_gemm = importlib.import_module(f"{package.__name__}.integrations.deep_gemm")
    deep_gemm.fp8_mqa_logits(q, (cache[0], torch.empty(16)), weights, counts, counts)


def _fp8_index(package: Any, every_row: bool) -> None:
    shapes = itertools.product((1, 2, 4, 64), (64, 128), (128, 256)) if every_row else [(1, 64, 128), (64, 64, 128)]
    for queries, heads, size in shapes:
        q, cache = torch.empty(queries, heads, size, dtype=_FP8), torch.empty(8, 64, size, dtype=_FP8)
        lengths, table = torch.zeros(2, dtype=torch.int32), torch.zeros(1, 8, dtype=torch.int32)
        scales = torch.empty(8, 64)
        package.fp8_index(q, torch.empty(queries, heads), cache, scales, lengths, lengths[:1], table, causal=True)
    if every_row:
        _other_key_layouts(package)
    package.quantize(torch.empty(4, 64, size))
    package.write_cache(torch.empty(2, size), cache, scales, lengths)
    selections = [(width, 64) for width in (1024, 4096, 8192, 16384, 32768, 1 << 20)] + [(1 << 20, 1 << 14)]
    for width, k in selections if every_row else [(4096, 64)]:
        package.topk(torch.empty(2, width), k)


def _fused_softmax(package: Any, every_row: bool) -> None:
    even, odd = (32, 128, 224, 256, 768, 1024, 8192, 9000, 20000), (127, 511, 2047, 8191, 9001, 20001)
    for width in even + odd if every_row else (129, 384, 9000):
        mask = torch.empty(1, 8, width, dtype=torch.bool)
        package.fused_softmax(_leaf(1, 8, 4, 16, width), mask, _leaf(1, 1, 4, 16, width)).sum().backward()


def _padded_attn(package: Any, every_row: bool) -> None:
    for dtype, size in _DTYPES_AND_HEAD_SIZES if every_row else [(torch.bfloat16, 64)]:
        q, k = (_leaf(2, 2048, heads, size, dtype=dtype) for heads in (4, 2))
        mask = torch.empty(2, 2048, dtype=torch.bool)
        for tokens in (2048, 512, 192) if every_row else (2048,):
            keys, real = k[:, :tokens], mask[:, :tokens]
            package.padded_attention(q[:, :tokens], keys, keys, real, query_mask=real).sum().backward()
        for queries, tokens in ((1, 2048), (96, 96), (2048, 96)) if every_row else [(1, 2048)]:
            package.padded_attention(q[:, :queries], k[:, :tokens], k[:, :tokens], mask[:, :tokens])


def _rotary(package: Any, every_row: bool) -> None:
    q, k, table, weight = _leaf(2, 40, 8, 128), _leaf(2, 40, 2, 128), _leaf(40, 128).detach(), _leaf(128)
    for rotated in (128, 32) if every_row else (128,):
        torch.cat(package.apply_rotary_pos_emb(q, k, table[:, :rotated], table[:, :rotated]), 2).sum().backward()
    torch.cat(package.rms_norm_rotary(q, k, weight, weight, table, table), 2).sum().backward()
    package.rotary_embedding(torch.zeros(40, dtype=torch.int64), q[0].detach(), None, 128, table, is_neox=False)


CALLS: dict[str, Callable[[Any, bool], None]] = {
    "forgetting_attn": _forgetting_attn,
    "fp8_index": _fp8_index,
    "fused_softmax": _fused_softmax,
    "padded_attn": _padded_attn,
    "rotary": _rotary,
}
