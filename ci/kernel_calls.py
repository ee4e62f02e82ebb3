"""Calls for `compile_kernels.py`. Each function makes a package's typical calls, or enough to use every tile row."""

import importlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernel_shared.decoding import Requests

_FP8 = torch.float8_e4m3fn
_DTYPES_AND_HEAD_SIZES = list(itertools.product((torch.bfloat16, torch.float32), (64, 128, 256)))


def _leaf(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def _attention_forms(every_row: bool, typical_size: int) -> list[tuple[torch.dtype, int, int]]:
    """The dtype, and the sizes of keys and values."""
    if not every_row:
        return [(torch.bfloat16, typical_size, typical_size)]
    return [(dtype, size, size) for dtype, size in _DTYPES_AND_HEAD_SIZES] + [(torch.bfloat16, 192, 128)]


def _decoding_steps(every_row: bool, dtype: torch.dtype, *sizes: int, gates: Any = None) -> list[dict[str, Any]]:
    """A mix of single tokens and a chunk, and then single tokens in the shortest tile and in the tallest."""
    mix = Requests([200] * 3, [1, 1, 100], (8, 2), (sizes[0], sizes[1]), 16, dtype, gates)
    others = [mix._replace(queries=1), mix._replace(queries=1, heads=(128, 2), page_size=None)] if every_row else []
    return [requests.arguments("cpu") for requests in (mix, *others)]


def _forgetting_attn(package: Any, every_row: bool) -> None:
    for dtype, size, value_size in _attention_forms(every_row, 128):
        for tokens in (4096, 2048, 192) if every_row else (4096,):
            q, k = (_leaf(2, tokens, heads, size, dtype=dtype) for heads in (8, 2))
            package.parallel_forgetting_attn(q, k, k[..., :value_size], _leaf(2, tokens, 8)).sum().backward()
        short = torch.zeros(100, dtype=torch.int32)
        package.parallel_forgetting_attn(q[:1], k[:1], k[:1], _leaf(1, tokens, 8), cu_seqlens=short).sum().backward()
        for step in _decoding_steps(every_row, dtype, size, value_size, gates=(0, 0)):
            package.forgetting_attn_decode(**step, window_size=100, seq_start=step["cache_seqlens"])
    package.count_forgotten(step["g_cache"], step["cache_seqlens"], 1.0, 1, block_table=step["block_table"])


def _other_key_layouts(package: Any) -> None:
    """Small heads in small pages, and keys without pages."""
    q, cache, weights = torch.empty(64, 64, 64, dtype=_FP8), torch.empty(8, 16, 64, dtype=_FP8), torch.empty(64, 64)
    counts = torch.zeros(64, dtype=torch.int64)
    package.fp8_index(q, weights, cache, torch.empty(8, 16), counts[:2], counts[:1], counts[None])
    deep_gemm = importlib.import_module(f"{package.__name__}.integrations.deep_gemm")
    deep_gemm.fp8_mqa_logits(q, (cache[0], torch.empty(16)), weights, counts, counts)
    deep_gemm.fp8_mqa_logits(q, (cache[0], torch.empty(16)), weights, counts, counts, max_seqlen_k=8)


def _preparation(package: Any, cache: Tensor, scales: Tensor, slots: Tensor) -> None:
    """Both pairings, a number of pairs that is no power of two, and both forms of the attention's cache."""
    x, latent = _leaf(2, 64, cache.shape[2]), _leaf(2, 576)
    for pairs, options in ((32, {"hadamard": True}), (32, {"interleaved": True}), (24, {})):
        angles = torch.empty(2, 2, pairs)
        package.prepare_queries(x, torch.empty(2, 64), *angles, **options)
        package.prepare_keys(x[:, 0], x[0, 0], x[0, 1], *angles, cache, scales, slots, **options)
    for latents in (torch.empty(8, 64, 656, dtype=torch.uint8), torch.empty(8, 576, dtype=torch.bfloat16)):
        package.write_latent_cache(latent[:, :512], latent[:, 512:], latents, slots)


def _sparse_layer(package: Any, every_row: bool) -> None:
    q, kv, indices = _leaf(2, 128, 576), _leaf(9, 576), torch.empty(2, 256, dtype=torch.int32)
    for pool in (kv, torch.empty(9, 656, dtype=torch.uint8))[: 1 + every_row]:
        out, lse = package.sparse_attention(q, pool, indices, 1.0, sinks=_leaf(128), return_lse=True)
        target = package.attention_target(q, pool, indices, lse, 1.0)
        loss = package.indexer_loss(_leaf(2, 128, 128), _leaf(9, 128), _leaf(2, 128), indices, target)
        for deterministic in (True, False)[not every_row :]:
            torch.use_deterministic_algorithms(deterministic)
            (out.sum() + loss.sum()).backward(retain_graph=True)
    if every_row:
        package.sparse_attention(q[:, :16], kv, indices, 1.0)
        for pool in (kv, torch.empty(9, 656, dtype=torch.uint8)):
            package.sparse_attention(q, pool, indices[:, :2], 1.0, sinks=_leaf(128)).sum().backward()


def _with_a_schedule(package: Any, q: Tensor, cache: Tensor, scales: Tensor) -> None:
    """Two requests, since one takes no schedule."""
    (queries, heads, _), lengths = q.shape, torch.zeros(3, dtype=torch.int32)
    schedule = package.prepare_schedule(lengths, lengths[:2], heads, queries)
    indices = lengths, lengths[:2], torch.zeros(2, 8, dtype=torch.int32)
    package.fp8_index(q, torch.empty(queries, heads), cache, scales, *indices, queries, schedule=schedule)


def _fp8_index(package: Any, every_row: bool) -> None:
    _sparse_layer(package, every_row)
    shapes = itertools.product((1, 2, 4, 64), (64, 128), (128, 256)) if every_row else [(1, 64, 128), (64, 64, 128)]
    for queries, heads, size in shapes:
        q, cache = torch.empty(queries, heads, size, dtype=_FP8), torch.empty(8, 64, size, dtype=_FP8)
        lengths, table = torch.zeros(2, dtype=torch.int32), torch.zeros(1, 8, dtype=torch.int32)
        scales = torch.empty(8, 64)
        package.fp8_index(q, torch.empty(queries, heads), cache, scales, lengths, lengths[:1], table, causal=True)
        if (heads, size) == (64, 128):
            _with_a_schedule(package, q, cache, scales)
    if every_row:
        _other_key_layouts(package)
    package.quantize(torch.empty(4, 64, size))
    package.write_cache(torch.empty(2, size), cache, scales, lengths)
    _preparation(package, cache, scales, lengths)
    package.fp8_index_topk(q, torch.empty(q.shape[:2]), cache, scales, lengths, lengths[:1], table, 64, as_slots=True)
    selections = [(2, width, 64) for width in (1024, 4096, 8192, 16384, 32768)] + [(999, 20000, 64), (2, 32768, 9000)]
    selections += [(2, 1 << 17, k) for k in (2048, 8192, 16384)]
    for rows, width, k in selections if every_row else [(2, 4096, 64), (2, 32768, 64)]:
        package.topk(torch.empty(rows, width), k)


def _fused_softmax(package: Any, every_row: bool) -> None:
    even, odd = (32, 128, 224, 256, 768, 1024, 8192, 9000, 20000), (127, 511, 2047, 8191, 9001, 20001)
    for width in even + odd if every_row else (129, 384, 9000):
        mask = torch.empty(1, 8, width, dtype=torch.bool)
        package.fused_softmax(_leaf(1, 8, 4, 16, width), mask, _leaf(1, 1, 4, 16, width)).sum().backward()
    forms = (
        itertools.product((torch.bfloat16, torch.float32), (8, 32, 48, 128)) if every_row else [(torch.bfloat16, 32)]
    )
    for dtype, size in forms:
        x, biases = (
            _leaf(999, 4, 99, size, dtype=dtype),
            [torch.empty(999, 1, 1, 99), _leaf(4, 99, 99, dtype=torch.float32)],
        )
        package.pair_bias_attention(x, x, x, biases).sum().backward()
        if every_row:
            few = x[:, :, :2]
            package.pair_bias_attention(x, few, few, [bias[..., :2] for bias in biases]).sum().backward()


def _padded_attn(package: Any, every_row: bool) -> None:
    # Batch, queries, keys, key heads of the 8 query heads, and whether to train.
    shapes = [(2, 2048, 2048, 2, True), (2, 1, 2048, 2, False), (10, 2048, 2048, 8, True)]
    if every_row:
        shapes += [(16, 512, 512, 2, True), (2, 192, 192, 2, True), (64, 32, 4096, 2, False)]
        shapes += [(2, 96, 96, 2, False), (8, 2048, 77, 8, False), (2, 192, 4, 2, True)]
    for (dtype, size, value_size), shape in itertools.product(_attention_forms(every_row, 64), shapes):
        batch, queries, keys, key_heads, trains = shape
        q, k = _leaf(batch, queries, 8, size, dtype=dtype), _leaf(batch, keys, key_heads, size, dtype=dtype)
        mask = torch.empty(batch, keys, dtype=torch.bool)
        query_mask = mask if trains and queries == keys else None
        out = package.padded_attention(q, k, k[..., :value_size], mask, query_mask=query_mask)
        if trains:
            out.sum().backward()
        if every_row or shape == shapes[0]:
            _padded_attn_with_options(package, q, k, k[..., :value_size], mask, trains)
    packed, starts = _leaf(300, 2, 64), torch.zeros(5, dtype=torch.int32)
    package.packed_attention(packed, packed, packed, starts, causal=True).sum().backward()
    for form in _attention_forms(every_row, 64):
        for step in _decoding_steps(every_row, *form):
            package.paged_attention(**step, softcap=30.0, sinks=torch.empty(step["q"].shape[-2]))
    flash_attn, q = importlib.import_module(f"{package.__name__}.integrations.flash_attn"), torch.empty(2, 1, 2, 64)
    flash_attn.flash_attn_with_kvcache(q, *torch.empty(2, 2, 9, 2, 64), q, q, cache_seqlens=starts[:2])
    if every_row:
        long = torch.empty(2, 4096, 8, 128, dtype=torch.bfloat16)
        package.padded_attention(long, long, long, softcap=30.0)
        _tokens_innermost(package)


def _padded_attn_with_options(package: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, trains: bool) -> None:
    """All at once, and the bias in float32, which takes the most shared memory."""
    bias, sinks = _leaf(q.shape[2], q.shape[1], k.shape[1], dtype=torch.float32), _leaf(q.shape[2])
    options = {"window": (k.shape[1] - 2, None), "softcap": 30.0, "sinks": sinks, "bias": bias, "dropout_p": 0.1}
    out = package.padded_attention(q, k, v, mask, segment_ids=mask if q.shape[1] == k.shape[1] else None, **options)
    if trains:
        out.sum().backward()


def _tokens_innermost(package: Any) -> None:
    """float32 whose tiles have narrow rows in shared memory, which ptxas 12.8 can miscompile."""
    q, k = (
        _leaf(64, heads, tokens, 1, dtype=torch.float32).permute(3, 2, 1, 0) for heads, tokens in ((4, 9), (2, 989))
    )
    package.padded_attention(q, k, k, torch.empty(1, 989, dtype=torch.bool), causal=True).sum().backward()


def _rotary(package: Any, every_row: bool) -> None:
    q, k, table, weight = _leaf(2, 40, 8, 128), _leaf(2, 40, 2, 128), _leaf(40, 128).detach(), _leaf(128)
    for rotated in (128, 32) if every_row else (128,):
        torch.cat(package.apply_rotary_pos_emb(q, k, table[:, :rotated], table[:, :rotated]), 2).sum().backward()
    torch.cat(package.rms_norm_rotary(q, k, weight, weight, table, table), 2).sum().backward()
    package.rotary_embedding(torch.zeros(40, dtype=torch.int64), q[0].detach(), None, 128, table, is_neox=False)
    turned, positions = q[0].clone(), torch.zeros(40, dtype=torch.int64)
    package.rotary_embedding(positions, turned, None, 128, table[:, :32], rope_dim_offset=80, inverse=True)
    turned.sum().backward()
    if every_row:  # Adjacent pairs with a float32 angle for each feature, as a patched Flux has.
        wide = table.float()
        rotated_q, rotated_k = torch.ops.rotary.norm_and_rotate(q, k, weight, weight, wide, wide, True, 1e-6, False)
        torch.cat((rotated_q, rotated_k), 2).sum().backward()


CALLS: dict[str, Callable[[Any, bool], None]] = {
    "forgetting_attn": _forgetting_attn,
    "fp8_index": _fp8_index,
    "fused_softmax": _fused_softmax,
    "padded_attn": _padded_attn,
    "rotary": _rotary,
}
