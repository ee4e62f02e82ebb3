"""Times a small softmax beside PyTorch's, in an eager loop and on the GPU alone. Times are in us."""

from functools import partial
from pathlib import Path

from bench import compiled, eager
from workloads import SMALL, forward, forward_and_backward

from fused_softmax import fused_softmax
from kernel_shared import benchmark
from kernel_shared.measure import Case


def cases() -> list[Case]:
    inference, training = (partial(Case, f"{SMALL}, {name}", compare=True) for name in ("forward", "with backward"))
    return benchmark.eager_and_gpu(
        [
            inference(benchmark.OURS, partial(forward, fused_softmax, SMALL)),
            inference("torch.compile", partial(compiled, forward, SMALL)),
            training(benchmark.OURS, partial(forward_and_backward, fused_softmax, SMALL)),
            training("PyTorch", partial(forward_and_backward, eager, SMALL), precompile=False),
        ]
    )


if __name__ == "__main__":
    benchmark.main(cases(), Path(__file__).parent / "results" / "eager")
