"""Times small calls beside PyTorch's attention, in an eager loop and on the GPU alone. Times are in us."""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from workloads import SMALL, Attention, Workload, forward, ours, sdpa_options, unpadded_causal

from kernel_shared import benchmark, small_attention
from kernel_shared.measure import Case
from kernel_shared.timing import EagerLoop
from padded_attn import padded_attention

# More than the 1024 layouts that the package remembers, so each is forgotten before it comes round again.
NEW_LENGTHS = range(513, 1613)


def sdpa_without_transposes(workload: Workload) -> Callable[[], Any]:
    """PyTorch's own choice of kernel, with nothing around it that would cost host time."""
    q, k, v = (x.transpose(1, 2) for x in workload.inputs())
    return partial(scaled_dot_product_attention, q, k, v, **sdpa_options(workload))


def causal_with_mask(mask: Tensor) -> Attention:
    return partial(padded_attention, key_mask=mask, query_mask=mask, causal=True)


def with_new_lengths(contender: Callable[[Tensor], Attention], backward: bool) -> Callable[[], Any]:
    """Each call has another length. A batch of one keeps the GPU ahead of the host at the longest."""
    longest = max(NEW_LENGTHS)
    tensors = small_attention.inputs(longest, torch.bfloat16, batch=1)
    grad_outputs = torch.randn_like(tensors[0])
    mask = torch.ones(1, longest, dtype=torch.bool, device="cuda")
    # Shuffled, so that every short run of calls has about the same mean length.
    lengths = [NEW_LENGTHS[index] for index in torch.randperm(len(NEW_LENGTHS)).tolist()]
    steps = itertools.cycle(
        [
            (contender(mask[:, :n]), [x[:, :n].requires_grad_(backward) for x in tensors], grad_outputs[:, :n])
            for n in lengths
        ]
    )

    def call() -> Any:
        attention, leaves, grad_output = next(steps)
        output = attention(*leaves)
        return torch.autograd.grad(output, leaves, grad_output) if backward else output

    for _ in lengths:  # Whatever some length compiles, it does so now.
        call()
    return call


def cases() -> list[Case]:
    result = [
        Case(str(SMALL), benchmark.OURS, partial(forward, ours, SMALL)),
        Case(str(SMALL), "SDPA", partial(sdpa_without_transposes, SMALL), precompile=False),
    ]
    for form in small_attention.FORMS:
        case = partial(Case, str(form), compare=True)
        result += [
            case(benchmark.OURS, partial(form.prepare, unpadded_causal), precompile=not form.autocast),
            case("SDPA", partial(form.prepare, small_attention.sdpa), precompile=False),
        ]
    # PyTorch's own choice may be cuDNN, which builds a new plan for each length.
    flash = partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION)
    result = benchmark.eager_and_gpu(result)
    # These keep the host for longer than the GPU timer lets it run ahead, so they have no row of GPU time.
    shape = f"B=1, a new S from {min(NEW_LENGTHS)} to {max(NEW_LENGTHS)} each call, {small_attention.HEADS}, causal"
    for name, backward in (("forward", False), ("with backward", True)):
        case = partial(Case, f"{shape}, {name}, eager loop in us", timer=EagerLoop(), compare=True)
        sdpa = partial(with_new_lengths, lambda _mask: small_attention.causal_sdpa, backward)
        result += [
            case(benchmark.OURS, partial(with_new_lengths, causal_with_mask, backward)),
            case("SDPA, flash", sdpa, context=flash, precompile=False),
        ]
    return result


if __name__ == "__main__":
    benchmark.main(cases(), Path(__file__).parent / "results" / "eager")
