"""Times the kernels beside other ways to honour a mask. Times are in ms."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import workloads
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention
from workloads import Attention, Workload, forward, forward_and_backward, ours, sdpa_options

from kernel_shared import benchmark
from kernel_shared.measure import Case


def heads_first(attention: Callable[..., Any], **options: Any) -> Attention:
    return lambda q, k, v: attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options).transpose(1, 2)


def cudnn(workload: Workload) -> Attention:
    return sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(heads_first(scaled_dot_product_attention, **sdpa_options(workload)))


def flex(workload: Workload) -> Attention:
    """Its block mask is built outside the timed call."""
    torch.compiler.reset()
    mask, blocks = workload.mask(), None
    if mask is not None:
        sizes = (workload.batch, None, workload.tokens, workload.tokens)
        blocks = create_block_mask(lambda batch, _head, query, key: mask[batch, query] & mask[batch, key], *sizes)
    return heads_first(torch.compile(flex_attention, dynamic=False), block_mask=blocks)


def _boundaries(mask: Tensor) -> Tensor:
    return pad(mask.sum(1).cumsum(0), (1, 0)).int()


def fa3_unpadding(workload: Workload, *, scan_once: bool = False) -> Attention:
    """Gathers the real tokens and scatters the result. Finding them waits for the GPU, unless it is done only once."""
    from fa3_fwd_interface import flash_attn_varlen_func

    mask = workload.mask()
    assert mask is not None

    def scan() -> tuple[Tensor, Tensor, int]:
        return mask.flatten().nonzero()[:, 0], _boundaries(mask), int(mask.sum(1).max())

    found = cache(scan) if scan_once else scan

    def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        real, boundaries, longest = found()
        packed = [x.flatten(0, 1)[real] for x in (q, k, v)]
        out = flash_attn_varlen_func(*packed, boundaries, boundaries, longest, longest)
        return torch.zeros_like(q).flatten(0, 1).index_copy_(0, real, out).view_as(q)

    return attention


def fa3_packed(workload: Workload) -> Callable[[], Any]:
    """The input has no padding to begin with, so this shows what honouring a mask costs."""
    from fa3_fwd_interface import flash_attn_func, flash_attn_varlen_func

    mask = workload.mask()
    if mask is None:
        return partial(flash_attn_func, *workload.inputs())
    packed, boundaries, longest = [x[mask] for x in workload.inputs()], _boundaries(mask), int(mask.sum(1).max())
    return partial(flash_attn_varlen_func, *packed, boundaries, boundaries, longest, longest)


def cases() -> list[Case]:
    result = []
    for workload in (workloads.JOINT, workloads.RAGGED, workloads.BERT, workloads.DENSE):
        for name, timed in (("forward", forward), ("with backward", forward_and_backward)):
            label = f"{workload}, {name}"
            result += [
                Case(label, benchmark.OURS, partial(timed, ours, workload), compare=True),
                # It leaves hidden queries unmasked, so its results are comparable only without a mask.
                Case(label, "cuDNN", partial(timed, cudnn, workload), compare=workload.padding is None),
                Case(label, "FlexAttention", partial(timed, flex, workload), compare=True),
            ]
            if timed is forward and workload.padding:
                for peer, scan_once in (("FA3, unpadding", False), ("FA3, unpadding, indices given", True)):
                    contender = partial(fa3_unpadding, scan_once=scan_once)
                    result.append(Case(label, peer, partial(forward, contender, workload), compare=True))
            if timed is forward:
                result.append(Case(label, "FA3, packed input", partial(fa3_packed, workload)))
    for workload in (*workloads.HEAD_SIZES, workloads.CROSS, *workloads.DECODE):
        label = f"{workload}, forward"
        result.append(Case(label, benchmark.OURS, partial(forward, ours, workload), compare=True))
        result.append(Case(label, "cuDNN", partial(forward, cudnn, workload), compare=workload.queries is not None))
        if workload.queries is None:
            result.append(Case(label, "FA3, packed input", partial(fa3_packed, workload)))
    return result


if __name__ == "__main__":
    benchmark.main(cases(), Path(__file__).parent / "results")
