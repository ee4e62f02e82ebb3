"""Times triangle attention beside trifast, and at odd lengths beside the next multiple of 128. Times are in ms."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from triangles import Triangle, forward, forward_and_backward, ours

from kernel_shared import benchmark
from kernel_shared.measure import Case

BESIDE_PEER = [Triangle(512), Triangle(1024)]
ALONE = [*map(Triangle, (259, 384, 700, 768, 813, 896)), *[Triangle(512, size=size) for size in (8, 16, 24, 48)]]


def trifast(triangle: Triangle) -> tuple[Callable[..., Tensor], list[Tensor]]:
    """It takes heads first, and copies any other layout. Here that copy is made outside its time."""
    from trifast import triangle_attention

    inputs, mask = triangle.inputs()
    hidden = ~mask

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return triangle_attention(*heads_first, bias[:, 0], hidden).transpose(1, 2)

    return attend, [x.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2) for x in inputs]


def cases() -> list[Case]:
    result = []
    for triangle in BESIDE_PEER + ALONE:
        contenders = {benchmark.OURS: ours} | ({"trifast": trifast} if triangle in BESIDE_PEER else {})
        for label, timed in (("forward", forward), ("with backward", forward_and_backward)):
            result += [
                Case(f"{triangle}, {label}", name, partial(timed, contender, triangle), compare=True)
                for name, contender in contenders.items()
            ]
    label, largest = f"{BESIDE_PEER[-1]}, with backward, peak MiB", BESIDE_PEER[-1]
    return result + [
        Case(label, name, partial(forward_and_backward, contender, largest), benchmark.peak_mib, precompile=False)
        for name, contender in ((benchmark.OURS, ours), ("trifast", trifast))
    ]


if __name__ == "__main__":
    benchmark.main(cases(), Path(__file__).parent / "results" / "pair_bias")
