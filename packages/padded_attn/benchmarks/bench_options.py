"""Times each option beside the fastest way that PyTorch has to compute it, at B=4, S=4096 and 16 heads of 128."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from bench import heads_first
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention
from workloads import Attention, Workload, forward, forward_and_backward

from kernel_shared import benchmark
from kernel_shared.measure import Case
from padded_attn import packed_attention, padded_attention

SHAPE = Workload("options", 4, 4096, 16, 128, None)
WINDOW, CAP, DROPOUT = 1024, 50.0, 0.1
SEGMENT_STARTS = (300, 350, 1400, 1411, 3000)


def segment_ids() -> Tensor:
    starts = torch.tensor(SEGMENT_STARTS, device="cuda")
    return (torch.arange(SHAPE.tokens, device="cuda")[:, None] >= starts).sum(1)


def dense_bias() -> Tensor:
    """One for each head, as T5 has."""
    return torch.randn(1, SHAPE.heads, SHAPE.tokens, SHAPE.tokens, device="cuda", dtype=torch.bfloat16)


def ours(**options: Any) -> Attention:
    return partial(padded_attention, **options)


def ours_packed() -> Attention:
    starts = [row * SHAPE.tokens + start for row in range(SHAPE.batch) for start in (0, *SEGMENT_STARTS)]
    boundaries = torch.tensor([*starts, SHAPE.batch * SHAPE.tokens], device="cuda")

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return packed_attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), boundaries, causal=True).view_as(q)

    return attend


def flex(also_visible: Callable[[Tensor, Tensor], Tensor], **options: Any) -> Attention:
    """Causal. Its block mask is built outside the timed call."""
    torch.compiler.reset()
    sizes = (None, None, SHAPE.tokens, SHAPE.tokens)
    blocks = create_block_mask(lambda _batch, _head, query, key: (key <= query) & also_visible(query, key), *sizes)
    return heads_first(torch.compile(flex_attention, dynamic=False), block_mask=blocks, **options)


def flex_segments() -> Attention:
    ids = segment_ids()
    return flex(lambda query, key: ids[query] == ids[key])


def sdpa(backend: SDPBackend, **options: Any) -> Attention:
    return sdpa_kernel(backend)(heads_first(scaled_dot_product_attention, **options))


CONTENDERS: dict[str, dict[str, Callable[[], Attention]]] = {
    "causal": {benchmark.OURS: partial(ours, causal=True)},
    f"causal, window of {WINDOW}": {
        benchmark.OURS: partial(ours, window=(WINDOW - 1, 0)),
        "FlexAttention": partial(flex, lambda query, key: query - key < WINDOW),
    },
    "causal, segments": {
        benchmark.OURS: lambda: ours(causal=True, segment_ids=segment_ids().expand(SHAPE.batch, -1)),
        "FlexAttention": flex_segments,
    },
    "causal, the same segments packed": {benchmark.OURS: ours_packed},
    "causal, softcap": {
        benchmark.OURS: partial(ours, causal=True, softcap=CAP),
        "FlexAttention": partial(flex, lambda _, key: key >= 0, score_mod=lambda x, *_: CAP * torch.tanh(x / CAP)),
    },
    "causal, dropout": {
        benchmark.OURS: partial(ours, causal=True, dropout_p=DROPOUT),
        "cuDNN": partial(sdpa, SDPBackend.CUDNN_ATTENTION, is_causal=True, dropout_p=DROPOUT),
    },
    "dense bias": {
        benchmark.OURS: lambda: ours(bias=dense_bias()),
        "cuDNN": lambda: sdpa(SDPBackend.CUDNN_ATTENTION, attn_mask=dense_bias()),
        "SDPA, efficient": lambda: sdpa(SDPBackend.EFFICIENT_ATTENTION, attn_mask=dense_bias()),
    },
}


def prepare(timed: Callable[..., Callable[[], Any]], make: Callable[[], Attention]) -> Callable[[], Any]:
    return timed(lambda _: make(), SHAPE)


def cases() -> list[Case]:
    return [
        # Two kinds of dropout draw differently.
        Case(f"{option}, {label}", name, partial(prepare, timed, make), compare="dropout" not in option)
        for option, contenders in CONTENDERS.items()
        for label, timed in (("forward", forward), ("with backward", forward_and_backward))
        for name, make in contenders.items()
    ]


if __name__ == "__main__":
    benchmark.main(cases(), Path(__file__).parent / "results" / "options")
