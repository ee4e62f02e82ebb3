"""Times the kernels beside fla's, and beside attention without a gate. Times are in ms."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from workloads import GATES, LARGE, Workload, forward, forward_and_backward

from forgetting_attn import parallel_forgetting_attn
from kernel_shared import benchmark
from kernel_shared.measure import Case


def fla(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Tensor:
    from fla.ops.forgetting_attn import parallel_forgetting_attn

    return parallel_forgetting_attn(q, k, v, g)


def fa3(q: Tensor, k: Tensor, v: Tensor, _gates: Tensor) -> Tensor:
    from fa3_fwd_interface import flash_attn_func

    return flash_attn_func(q, k, v, causal=True)


def cudnn(q: Tensor, k: Tensor, v: Tensor, _gates: Tensor | None = None) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def cudnn_with_backward(workload: Workload) -> Callable[[], Any]:
    return benchmark.with_backward(cudnn, *workload.inputs()[:3])


def cases() -> list[Case]:
    result = []
    for workload in (shape._replace(gates=gates) for gates in GATES for shape in LARGE):
        for name, timed in (("forward", forward), ("with backward", forward_and_backward)):
            label = f"{workload}, {name}"
            result += [
                Case(label, benchmark.OURS, partial(timed, parallel_forgetting_attn, workload), compare=True),
                Case(label, "fla", partial(timed, fla, workload), compare=True),
            ]
            if workload.gates == "slow" and timed is forward:
                result += [Case(label, "FA3, no gate", partial(forward, fa3, workload))]
                result += [Case(label, "cuDNN, no gate", partial(forward, cudnn, workload))]
            elif workload.gates == "slow":
                result += [Case(label, "cuDNN, no gate", partial(cudnn_with_backward, workload))]
    for workload in LARGE:
        for name, attention in ((benchmark.OURS, parallel_forgetting_attn), ("fla", fla)):
            prepare = partial(forward_and_backward, attention, workload)
            result.append(Case(f"{workload}, with backward, peak MiB", name, prepare, benchmark.peak_mib))
    return result


if __name__ == "__main__":
    benchmark.main(cases(), Path(__file__).parent / "results")
