"""Times every function beside PyTorch, with the kernels and tiles that a consumer card gets. Times are in ms.

`pruned_share` and `prepare_schedule` are left out, since PyTorch has no such step.

On Hopper neither side then uses its warpgroup matmuls for attention: SDPA is held to the backends that older cards run.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import fp8_index
import rotary
from forgetting_attn import count_forgotten, forgetting_attn_decode, parallel_forgetting_attn
from fused_softmax import fused_softmax, pair_bias_attention
from kernel_shared import benchmark, gpu_ms
from kernel_shared.measure import Case, Prepare
from kernel_shared.serving_workloads import BATCH
from kernel_shared.sparse import fp8_cache
from kernel_shared.testing import imitate_consumer_card
from padded_attn import packed_attention, padded_attention, paged_attention

from .layout import ROOT

_random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)


class Rivals(NamedTuple):
    """Two functions of the same inputs."""

    ours: Callable[..., Any]
    pytorch: Callable[..., Any]
    inputs: tuple[Tensor, ...] = ()


def _beside_reference(function: Callable[..., Any], *inputs: Tensor) -> Rivals:
    return Rivals(function, partial(function, backend="reference"), inputs)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] > k.shape[1], **options).transpose(1, 2)


def _heads(*shape: int) -> tuple[Tensor, ...]:
    return tuple(_random(shape) for _ in "qkv")


def _causal(size: int) -> Rivals:
    return Rivals(partial(padded_attention, causal=True), partial(_sdpa, is_causal=True), _heads(4, 4096, 16, size))


def _padded() -> Rivals:
    real = (torch.arange(512) < torch.linspace(128, 512, 64)[:, None]).cuda()
    ours = partial(padded_attention, key_mask=real, query_mask=real)
    return Rivals(ours, partial(_sdpa, attn_mask=real[:, None, None]), _heads(64, 512, 12, 64))


def _window() -> Rivals:
    visible = torch.ones(4096, 4096, dtype=torch.bool, device="cuda").tril().triu(-1023)
    ours = partial(padded_attention, causal=True, window=(1023, 0))
    return Rivals(ours, partial(_sdpa, attn_mask=visible), _heads(4, 4096, 16, 128))


def _packed() -> Rivals:
    starts = torch.arange(0, 16385, 1024, device="cuda")

    def ours(*inputs: Tensor) -> Tensor:
        q, k, v = (x.flatten(0, 1) for x in inputs)
        return packed_attention(q, k, v, starts, starts, causal=True).view_as(inputs[0])

    return Rivals(ours, partial(_sdpa, is_causal=True), _heads(16, 1024, 16, 128))


def _forgetting() -> Rivals:
    ours = partial(parallel_forgetting_attn, g=-torch.rand(4, 4096, 16, device="cuda") / 1000)
    return Rivals(ours, partial(_sdpa, is_causal=True), _heads(4, 4096, 16, 128))


def _decoding(function: Callable[..., Any], gates: tuple[float, float] | None) -> Rivals:
    unpaged = BATCH._replace(page_size=None).arguments("cuda")
    pytorch = partial(_sdpa, unpaged["q"], unpaged["k_cache"], unpaged["v_cache"])
    return Rivals(partial(function, **BATCH._replace(gates=gates).arguments("cuda")), pytorch)


def _forgotten() -> Rivals:
    step = BATCH._replace(gates=(-0.1, -0.01)).arguments("cuda")
    count = partial(count_forgotten, logit_bound=128**0.5, key_heads=BATCH.heads[1], block_table=step["block_table"])
    return _beside_reference(count, step["g_cache"], step["cache_seqlens"])


def _softmax() -> Rivals:
    mask = torch.rand(1, 256, 256, device="cuda") > 0.1
    hiding = torch.where(mask, 0, -1e9).bfloat16()[:, :, None, None]
    inputs = _random(1, 256, 4, 256, 256), _random(1, 1, 4, 256, 256)
    return Rivals(lambda x, bias: fused_softmax(x, mask, bias), lambda x, bias: (x + hiding + bias).softmax(-1), inputs)


def _triangle() -> Rivals:
    def ours(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return pair_bias_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias).transpose(1, 2)

    inputs = *_heads(384, 384, 4, 32), _random(1, 4, 384, 384)
    return Rivals(ours, lambda q, k, v, bias: _sdpa(q, k, v, attn_mask=bias), inputs)


def _scores(requests: int, queries: int, function: Callable[..., Any] = fp8_index.fp8_index) -> Rivals:
    rows, pages, e4m3 = requests * queries, requests * 128, torch.float8_e4m3fn
    tensors = (
        *(_random(rows, 64, 128).to(e4m3), _random(rows, 64).float()),
        *(_random(pages, 64, 128).to(e4m3), _random(pages, 64).float()),
        *(torch.arange(requests + 1).cuda() * queries, torch.full((requests,), 8192).cuda()),
        torch.randperm(pages).cuda().view(requests, -1),
    )
    return _beside_reference(partial(function, *tensors, max_q_seqlen=queries, causal=True))


def _queries() -> Rivals:
    prepare = partial(fp8_index.prepare_queries, hadamard=True, ue8m0=True)
    return _beside_reference(prepare, _random(8192, 64, 128), _random(8192, 64), *_random(2, 8192, 32))


def _keys(*, prepared: bool) -> Rivals:
    k, slots = _random(8192, 128), torch.randperm(8192).cuda()
    cache = _random(128, 64, 128).to(torch.float8_e4m3fn), _random(128, 64).float()
    if prepared:
        return _beside_reference(fp8_index.write_cache, k, *cache, slots)
    prepare = partial(fp8_index.prepare_keys, hadamard=True, ue8m0=True)
    return _beside_reference(prepare, k, *_random(2, 128), *_random(2, 8192, 32), *cache, slots)


def _latents() -> Rivals:
    parts, cache = _random(8192, 576).split(512, 1), fp8_cache(_random(8192, 576))
    return _beside_reference(fp8_index.write_latent_cache, *parts, cache, torch.randperm(8192).cuda())


def _topk() -> Rivals:
    return Rivals(partial(fp8_index.topk, k=2048), partial(torch.topk, k=2048), (_random(1024, 32768).float(),))


def _picks(queries: int) -> Tensor:
    return torch.randint(32768, (queries, 2048), device="cuda", dtype=torch.int32)


def _sparse(queries: int, *, fp8: bool = False) -> Rivals:
    kv, indices = _random(32768, 576), _picks(queries)
    attend = partial(fp8_index.sparse_attention, indices=indices, scale=0.07)
    return _beside_reference(attend, _random(queries, 16, 576), fp8_cache(kv) if fp8 else kv)


def _target() -> Rivals:
    inputs = _random(512, 16, 576), _random(32768, 576), _picks(512)
    lse = fp8_index.sparse_attention(*inputs, 0.07, return_lse=True)[1]
    return _beside_reference(partial(fp8_index.attention_target, scale=0.07), *inputs, lse)


def _loss() -> Rivals:
    keys, indices = _random(32768, 128), _picks(512)
    loss = partial(fp8_index.indexer_loss, indices=indices, target=_random(512, 2048).float().softmax(1))
    return _beside_reference(loss, _random(512, 64, 128), keys, _random(512, 64) / 90)


def _rotation(*, norm: bool) -> Rivals:
    q, k, weight, (cos, sin) = _random(16384, 32, 128), _random(16384, 8, 128), _random(128), _random(2, 16384, 128)
    if norm:
        return _beside_reference(partial(rotary.rms_norm_rotary, q, k, weight, weight, cos, sin))
    return _beside_reference(partial(rotary.apply_rotary_pos_emb, q, k, cos, sin))


def _positions() -> Rivals:
    rotate = partial(rotary.rotary_embedding, head_size=128, cos_sin_cache=_random(16384, 128))
    return _beside_reference(rotate, torch.randperm(16384).cuda(), _random(16384, 32, 128), _random(16384, 8, 128))


TRAINED: dict[str, Callable[[], Rivals]] = {
    "padded_attention: B=4, S=4096, 16 heads of 128, causal": partial(_causal, 128),
    "padded_attention: B=4, S=4096, 16 heads of 64, causal": partial(_causal, 64),
    "padded_attention: B=4, S=4096, 16 heads of 128, window of 1024": _window,
    "padded_attention: B=64, S=512, 12 heads of 64, right-padded": _padded,
    "packed_attention: 16 sequences of 1024, 16 heads of 128, causal": _packed,
    "parallel_forgetting_attn: B=4, T=4096, 16 heads of 128, slow gates": _forgetting,
    "fused_softmax: N=256, H=4, S=256": _softmax,
    "pair_bias_attention: N=384, 4 heads of 32": _triangle,
    "sparse_attention: 512 queries, 16 heads, k=2048": partial(_sparse, 512),
    "indexer_loss: 512 queries, 64 heads, k=2048": _loss,
}
SERVED: dict[str, Callable[[], Rivals]] = {
    "paged_attention: B=32, T=8192, 32/8 heads of 128": partial(_decoding, paged_attention, None),
    "forgetting_attn_decode: B=32, T=8192, 32/8 heads of 128": partial(_decoding, forgetting_attn_decode, (-0.001, 0)),
    "count_forgotten: B=32, T=8192, 32/8 heads, fast gates": _forgotten,
    "attention_target: 512 queries, 16 heads, k=2048": _target,
    "sparse_attention: 64 queries, 16 heads, k=2048, FP8 cache": partial(_sparse, 64, fp8=True),
    "fp8_index: 64 requests, 8192 keys": partial(_scores, 64, 1),
    "fp8_index: 1024 queries, 8192 keys": partial(_scores, 1, 1024),
    "fp8_index_topk: 1024 queries, 8192 keys": partial(_scores, 1, 1024, partial(fp8_index.fp8_index_topk, k=2048)),
    "topk: 1024 rows of 32768, k=2048": _topk,
    "quantize: T=8192, 64 heads": lambda: _beside_reference(fp8_index.quantize, _random(8192, 64, 128)),
    "prepare_queries: T=8192, 64 heads": _queries,
    "prepare_keys: T=8192": partial(_keys, prepared=False),
    "write_cache: T=8192": partial(_keys, prepared=True),
    "write_latent_cache: T=8192, FP8": _latents,
    "rotary_embedding: T=16384, 32/8 heads of 128": _positions,
    "apply_rotary_pos_emb: T=16384, 32/8 heads of 128": partial(_rotation, norm=False),
    "rms_norm_rotary: T=16384, 32/8 heads of 128": partial(_rotation, norm=True),
}


def _prepare(make: Callable[[], Rivals], side: str, backward: bool) -> Prepare:
    def prepare() -> Callable[[], Any]:
        imitate_consumer_card()
        rivals = make()
        return (benchmark.with_backward if backward else partial)(getattr(rivals, side), *rivals.inputs)

    return prepare


def cases() -> list[Case]:
    timer = partial(gpu_ms, repeats=7)
    return [
        Case(name + suffix, contender, _prepare(make, side, bool(suffix)), timer, precompile=side == "ours")
        for name, make in (TRAINED | SERVED).items()
        for suffix in (("", ", with backward") if name in TRAINED else ("",))
        for contender, side in ((benchmark.OURS, "ours"), ("PyTorch", "pytorch"))
    ]


if __name__ == "__main__":
    benchmark.main(cases(), ROOT / "ci" / "results" / "portable")
