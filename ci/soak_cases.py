"""Calls for `soak.py`. Between them they launch every kernel, on the default device and through public names.

A race needs one side to be kept waiting. So most shapes give each multiprocessor a few short jobs, and fit in L2.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

import fp8_index
from forgetting_attn import count_forgotten, forgetting_attn_decode, parallel_forgetting_attn
from fused_softmax import fused_softmax, pair_bias_attention
from kernel_shared.decoding import Requests
from kernel_shared.sparse import fp8_cache, selection
from kernel_shared.testing import output_and_grads
from padded_attn import packed_attention, padded_attention, paged_attention
from padded_attn._attention.dropout import draw_noise
from padded_attn.integrations.flash_attn import flash_attn_with_kvcache
from rotary import apply_rotary_pos_emb, rms_norm_rotary, rotary_embedding

Call: TypeAlias = Callable[[], Any]
"""Returns a nest of tensors, which the soak overwrites."""

_FP16, _BF16, _FP8 = torch.float16, torch.bfloat16, torch.float8_e4m3fn
# (dtype, batch, tokens, head size). The last three run the portable kernels on any GPU. Those of batch 8 and 32 are not
# brief, so their jobs are claimed and their softmax is optimistic.
_ATTENTION_SHAPES = [
    (_FP16, 4, 1280, 128),
    (_BF16, 64, 256, 128),
    (_BF16, 64, 256, 64),
    (_BF16, 4, 1280, 64),
    (_BF16, 32, 896, 64),
    (_BF16, 8, 2176, 128),
    (_BF16, 16, 512, 80),
    (_BF16, 16, 512, 256),
    (_BF16, 16, 192, 128),
    (_BF16, 16, 192, 64),
    (torch.float32, 4, 192, 64),
]


def _training(function: Callable[..., Tensor], *inputs: Tensor) -> Call:
    """The output has the first input's shape."""
    return partial(output_and_grads, function, inputs, torch.randn_like(inputs[0]))


def _heads(dtype: torch.dtype, batch: int, tokens: int, size: int) -> list[Tensor]:
    return [torch.randn(batch, tokens, heads, size, dtype=dtype) for heads in (4, 2, 2)]


def _right_padding(batch: int, tokens: int) -> Tensor:
    return torch.arange(tokens) < torch.linspace(tokens // 4, tokens, batch)[:, None]


def _forgetting(
    dtype: torch.dtype, batch: int, tokens: int, size: int, *, lowest_gate: float = 0.0, **options: Any
) -> Call:
    gates = torch.rand(batch, tokens, 4) * lowest_gate
    return _training(partial(parallel_forgetting_attn, **options), *_heads(dtype, batch, tokens, size), gates)


def _forgetting_packed() -> Call:
    cu_seqlens = torch.randint(5120, (24,)).sort().values
    return _forgetting(_BF16, 1, 5120, 128, lowest_gate=-0.1, cu_seqlens=cu_seqlens, window_size=200)


def _forgetting_crowded(size: int) -> Call:
    lengths = torch.randint(24, (256,))
    lengths[::32] = torch.randint(100, 500, (8,))
    return _forgetting(_BF16, 1, 6144, size, lowest_gate=-0.1, cu_seqlens=lengths.cumsum(0))


def _forgetting_split(queries: int, keys: int, heads: int) -> Call:
    """One key head has so few jobs that they are split."""
    q, k, v = (torch.randn(1, *shape, 128, dtype=_BF16) for shape in ((queries, heads), (keys, 1), (keys, 1)))
    return _training(parallel_forgetting_attn, q, k, v, -torch.rand(1, keys, heads) / 1000)


def _forgetting_decode() -> Call:
    q, k, v = _heads(_BF16, 16, 2048, 128)
    return partial(forgetting_attn_decode, q[:, :1], k, v, -torch.rand(16, 2048, 4) / 100, torch.randint(2049, (16,)))


def _paged_step(size: int, gates: tuple[float, float] | None = None) -> dict[str, Any]:
    """Single tokens, short chunks whose pages end in NaN, and a long request that is split."""
    lengths, queries = [*torch.randint(300, 900, (23,)).tolist(), 9000], [1, 3, 70, 290] * 6
    return Requests(lengths, queries, (4, 2), (size, size), 16, _BF16, gates).arguments(torch.get_default_device())


def _forgetting_paged(size: int) -> Call:
    step = _paged_step(size, gates=(-0.1, 0))
    count = partial(count_forgotten, step["g_cache"], step["cache_seqlens"], 2.0, 2, block_table=step["block_table"])
    return lambda: (forgetting_attn_decode(**step), forgetting_attn_decode(**step, seq_start=count()))


def _paged(size: int, **options: Any) -> Call:
    return partial(paged_attention, **_paged_step(size), return_lse=True, **options)


def _appending() -> Call:
    (q, k, v), (_, k_cache, v_cache) = _heads(_BF16, 16, 2, 128), _heads(_BF16, 16, 1024, 128)
    return partial(flash_attn_with_kvcache, q, k_cache, v_cache, k, v, cache_seqlens=torch.randint(1023, (16,)))


def _padded(dtype: torch.dtype, batch: int, tokens: int, size: int, **options: Any) -> Call:
    attend = partial(padded_attention, key_mask=_right_padding(batch, tokens), causal=True, **options)
    return _training(attend, *_heads(dtype, batch, tokens, size))


def _padded_with_holes(size: int) -> Call:
    """Every tile has rows to zero in shared memory, and any that is multiplied too soon spreads its NaN."""
    real = torch.rand(16, 512) > 0.1
    inputs = [x.masked_fill(~real[..., None, None], torch.nan) for x in _heads(_BF16, 16, 512, size)]
    return _training(partial(padded_attention, key_mask=real, query_mask=real), *inputs)


def _padded_split(queries: int, keys: int, heads: int) -> Call:
    q, k, v = (torch.randn(1, *shape, 128, dtype=_BF16) for shape in ((queries, heads), (keys, 1), (keys, 1)))
    return _training(partial(padded_attention, key_mask=torch.arange(keys)[None] > keys // 3), q, k, v)


def _padded_fused(size: int) -> Call:
    """The smallest call that selects the kernel. Its padding makes jobs catch up with those whose turn comes first."""
    real = _right_padding(9, 2048)
    inputs = [torch.randn(9, 2048, 4, size, dtype=_BF16).masked_fill(~real[..., None, None], torch.nan) for _ in "qkv"]
    return _training(partial(padded_attention, key_mask=real, query_mask=real), *inputs)


def _padded_segments(dtype: torch.dtype, batch: int, tokens: int, size: int) -> Call:
    ids = (torch.rand(batch, tokens) < 4 / tokens).cumsum(1)
    return _padded(dtype, batch, tokens, size, segment_ids=ids, window=(tokens // 2, None))


def _padded_logit_options(dtype: torch.dtype, batch: int, tokens: int, size: int) -> Call:
    """Through the operator, which takes dropout's noise, so that every run drops the same weights."""
    (q, k, v), real = _heads(dtype, batch, tokens, size), _right_padding(batch, tokens)
    others = (None, None, None, draw_noise(q, k), True, size**-0.5)

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, bias: Tensor) -> Any:
        operator = torch.ops.padded_attn.forward_with_options
        return operator(q, k, v, real, None, sinks, bias, *others, softcap=5.0, dropout_p=0.1)[0]

    return _training(attend, q, k, v, torch.randn(4), torch.randn(4, tokens, tokens, dtype=dtype))


def _packed() -> Call:
    starts_q, starts_k = (torch.randint(5120, (24,)).sort().values for _ in "qk")
    attend = partial(packed_attention, cu_seqlens_q=starts_q, cu_seqlens_k=starts_k, causal=True)
    return _training(attend, *(x[0] for x in _heads(_BF16, 1, 5120, 128)))


def _padded_decode() -> Call:
    q, k, v = _heads(_BF16, 16, 2048, 128)
    return partial(padded_attention, q[:, :1], k, v, _right_padding(16, 2048))


def _scores(requests: int, queries: int, keys: int, function: Callable[..., Any] = fp8_index.fp8_index) -> Call:
    rows, pages = requests * queries, requests * keys // 64
    tensors = (
        *(torch.randn(rows, 64, 128).to(_FP8), torch.randn(rows, 64)),
        *(torch.randn(pages, 64, 128).to(_FP8), torch.rand(pages, 64)),
        *(torch.arange(requests + 1) * queries, torch.randint(keys // 2, keys + 1, (requests,))),
        torch.randperm(pages).view(requests, -1),
    )
    return partial(function, *tensors, max_q_seqlen=queries, causal=True)


def _scores_on_schedule(*tensors: Tensor, max_q_seqlen: int, causal: bool) -> Tensor:
    schedule = fp8_index.prepare_schedule(tensors[4], tensors[5], tensors[0].shape[1], max_q_seqlen)
    function: Callable[..., Tensor] = fp8_index.fp8_index
    return function(*tensors, max_q_seqlen=max_q_seqlen, causal=causal, schedule=schedule)


def _topk(rows: int, width: int, k: int) -> Call:
    # Rounding makes ties, which take the longer path.
    return partial(fp8_index.topk, torch.randn(rows, width).bfloat16().float(), k)


def _quantizers() -> Call:
    keys, slots = torch.randn(4096, 128, dtype=_BF16), torch.randperm(4096)
    cache = torch.empty(64, 64, 128, dtype=_FP8), torch.empty(64, 64)

    def call() -> Any:
        fp8_index.write_cache(keys, *cache, slots)
        return cache, fp8_index.quantize(keys.view(64, -1))

    return call


def _preparation() -> Call:
    q, weights, slots = torch.randn(512, 64, 128, dtype=_BF16), torch.randn(512, 64), torch.randperm(512)
    angles, norm, latent = torch.randn(2, 512, 32), torch.randn(2, 128), torch.randn(512, 576, dtype=_BF16)
    cache, latents = (torch.empty(8, 64, 128, dtype=_FP8), torch.empty(8, 64)), torch.empty(512, 656, dtype=torch.uint8)

    def call() -> Any:
        fp8_index.prepare_keys(q[:, 0], norm[0], norm[1], angles[0], angles[1], *cache, slots, hadamard=True)
        fp8_index.write_latent_cache(latent[:, :512], latent[:, 512:], latents, slots)
        return cache, latents, fp8_index.prepare_queries(q, weights, angles[0], angles[1], hadamard=True)

    return call


def _sparse(queries: int, heads: int, picks: int, *, fp8: bool = False) -> partial[Any]:
    q, (kv, indices) = torch.randn(queries, heads, 576, dtype=_BF16), selection(torch.randn(4096, 576), queries, picks)
    return partial(fp8_index.sparse_attention, q, fp8_cache(kv) if fp8 else kv.to(_BF16), indices, 0.05)


def _sparse_training(gap: int, picks: int = 100) -> Call:
    """A gap between the keys selects the portable kernels."""
    q, kv, indices, scale = _sparse(140, 32, picks).args
    kv = torch.nn.functional.pad(kv, (0, gap))[:, :576]
    of_indexer = torch.randn(140, 32, 128, dtype=_BF16), kv[:, :128], torch.randn(140, 32) / 64

    def layer(q: Tensor, kv: Tensor, index_q: Tensor, index_k: Tensor, weights: Tensor) -> Tensor:
        out, lse = fp8_index.sparse_attention(q, kv, indices, scale, return_lse=True)
        target = fp8_index.attention_target(q, kv, indices, lse, scale)
        return out + fp8_index.indexer_loss(index_q, index_k, weights, indices, target)[:, None, None]

    def call() -> Any:
        torch.use_deterministic_algorithms(True)  # Only then do the keys' gradients repeat.
        results = output_and_grads(layer, (q, kv, *of_indexer), q[..., :512])
        torch.use_deterministic_algorithms(False)
        return results

    return call


def _softmax(sequences: int, queries: int, width: int) -> Call:
    mask = torch.rand(1, sequences, width) > 0.1
    logits, bias = (torch.randn(1, count, 2, queries, width, dtype=_BF16) for count in (sequences, 1))
    return _training(lambda logits, bias: fused_softmax(logits, mask, bias), logits, bias)


def _pair_bias(dtype: torch.dtype, rows: int, tokens: int, size: int) -> Call:
    q, k, v = (torch.randn(rows, 4, tokens, size, dtype=dtype) for _ in "qkv")
    mask = (torch.rand(rows, tokens) > 0.1) & (torch.arange(rows) > 0)[:, None]
    return _training(partial(pair_bias_attention, mask=mask), q, k, v, torch.randn(4, tokens, tokens))


def _rotation(*, norm: bool) -> Call:
    q, (cos, sin) = torch.randn(2048, 8, 128, dtype=_BF16), torch.randn(2, 2048, 96, dtype=_BF16)
    if norm:
        return _training(lambda q, weight: rms_norm_rotary(q, None, weight, None, cos, sin)[0], q, q[0, 0].clone())
    return _training(lambda q: apply_rotary_pos_emb(q, None, cos, sin)[0], q)


def _rotation_from_an_offset() -> Call:
    q, cache = torch.randn(2048, 8, 128, dtype=_BF16), torch.randn(2048, 32, dtype=_BF16)
    positions = torch.randperm(2048)

    def rotate(q: Tensor) -> Tensor:
        q, in_place = q.clone(), q.detach().clone()
        for x in (q, in_place):
            rotary_embedding(positions, x, None, 128, cache, rope_dim_offset=80, inverse=True)
        return q + in_place

    return _training(rotate, q)


def _by_shape(make: Callable[..., Call]) -> dict[str, Callable[[], Call]]:
    return {
        f"{str(dtype).removeprefix('torch.')}, B={batch}, T={tokens}, heads of {size}": partial(
            make, dtype, batch, tokens, size
        )
        for dtype, batch, tokens, size in _ATTENTION_SHAPES
    }


# A scale of 4 spreads the logits so far that the optimistic softmax has to redo its jobs.
CASES: dict[str, dict[str, Callable[[], Call]]] = {
    "forgetting_attn": {
        **_by_shape(_forgetting),
        "pruned": partial(_forgetting, _BF16, 4, 1280, 128, lowest_gate=-0.5),
        "redone jobs": partial(_forgetting, _BF16, 16, 1280, 128, scale=4.0),
        "packed, with a window": _forgetting_packed,
        "short sequences, heads of 64": partial(_forgetting_crowded, 64),
        "short sequences, heads of 128": partial(_forgetting_crowded, 128),
        "split heads": partial(_forgetting_split, 1024, 1024, 16),
        "split keys, 24 queries": partial(_forgetting_split, 24, 8192, 4),
        "split keys, 256 queries": partial(_forgetting_split, 256, 8192, 4),
        "decoding": _forgetting_decode,
        "paged, heads of 64": partial(_forgetting_paged, 64),
        "paged, heads of 128": partial(_forgetting_paged, 128),
    },
    "fp8_index": {
        "decoding": partial(_scores, 64, 1, 2048),
        "decoding, prepared schedule": partial(_scores, 64, 1, 2048, _scores_on_schedule),
        "two queries each": partial(_scores, 64, 2, 1024),
        "four queries each": partial(_scores, 64, 4, 1024),
        "short prefills": partial(_scores, 16, 64, 512),
        "sparse attention, short jobs": partial(_sparse, 300, 64, 200),
        "sparse attention, FP8": partial(_sparse, 300, 64, 200, fp8=True),
        "sparse attention, split": partial(_sparse, 4, 128, 2048),
        "sparse attention, few heads": partial(_sparse, 16, 16, 512, fp8=True),
        "sparse training": partial(_sparse_training, 0),
        "sparse training, portable": partial(_sparse_training, 8),
        "sparse training, few keys": partial(_sparse_training, 0, 6),
        "top-k of short rows": partial(_topk, 512, 4096, 512),
        "top-k of a few long rows": partial(_topk, 8, 131072, 2048),
        "top-k of many long rows": partial(_topk, 600, 20000, 512),
        "top-k, streamed": partial(_topk, 8, 40000, 16384),
        "quantize and write_cache": _quantizers,
        "top-k as slots": partial(_scores, 64, 2, 1024, partial(fp8_index.fp8_index_topk, k=256, as_slots=True)),
        "prepare_queries, prepare_keys and write_latent_cache": _preparation,
    },
    "fused_softmax": {
        "rows of 129": partial(_softmax, 64, 129, 129),
        "rows of 1024": partial(_softmax, 32, 32, 1024),
        "rows of 4099": partial(_softmax, 16, 16, 4099),
        "rows of 9000": partial(_softmax, 16, 8, 9000),
        "pair bias": partial(_pair_bias, _BF16, 140, 259, 32),
        "pair bias, many short jobs": partial(_pair_bias, _BF16, 999, 99, 16),
        "pair bias, heads of 48": partial(_pair_bias, _BF16, 230, 200, 48),
        "pair bias, few keys": partial(_pair_bias, _BF16, 999, 6, 32),
        "pair bias, float32": partial(_pair_bias, torch.float32, 32, 99, 24),
    },
    "padded_attn": {
        **_by_shape(_padded),
        "redone jobs": partial(_padded, _BF16, 16, 1280, 128, scale=4.0),
        "holes, heads of 64": partial(_padded_with_holes, 64),
        "holes, heads of 128": partial(_padded_with_holes, 128),
        "decoding": _padded_decode,
        "a short text": partial(_padded, _FP16, 256, 77, 64),
        "few keys": partial(_padded_split, 8192, 6, 4),
        "split, 24 queries": partial(_padded_split, 24, 8192, 4),
        "split, 256 queries": partial(_padded_split, 256, 8192, 4),
        "split heads and queries": partial(_padded_split, 2048, 256, 4),
        "five matmuls, heads of 64": partial(_padded_fused, 64),
        "five matmuls, heads of 80": partial(_padded_fused, 80),
        "five matmuls, heads of 128": partial(_padded_fused, 128),
        "segments and a window": partial(_padded_segments, _BF16, 16, 1280, 128),
        "segments and a window, heads of 64": partial(_padded_segments, _BF16, 48, 1024, 64),
        "segments and a window, portable": partial(_padded_segments, _BF16, 16, 192, 64),
        "softcap, sinks, bias and dropout, heads of 64": partial(_padded_logit_options, _BF16, 64, 256, 64),
        "softcap, sinks, bias and dropout, heads of 128": partial(_padded_logit_options, _FP16, 4, 1280, 128),
        "softcap, sinks, bias and dropout, portable": partial(_padded_logit_options, _BF16, 16, 192, 64),
        "packed": _packed,
        "appending": _appending,
        "paged": partial(_paged, 128),
        "paged, with a window": partial(_paged, 64, window=(500, 0)),
    },
    "rotary": {
        "rotation": partial(_rotation, norm=False),
        "norm": partial(_rotation, norm=True),
        "from an offset": _rotation_from_an_offset,
    },
}
