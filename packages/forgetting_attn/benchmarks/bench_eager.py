"""Times small calls beside fla's and PyTorch's, in an eager loop and on the GPU alone. Times are in us."""

from functools import partial
from pathlib import Path

import bench
import bench_decode
import decode_workloads
from workloads import with_slow_gates

from forgetting_attn import parallel_forgetting_attn
from kernel_shared import benchmark, small_attention
from kernel_shared.measure import Case

DECODE = decode_workloads.unpaged((1024,) * 4, 32, 8, 128)


def cases() -> list[Case]:
    ours, fla = (partial(with_slow_gates, attention) for attention in (parallel_forgetting_attn, bench.fla))
    result = []
    for form in small_attention.FORMS:
        case = partial(Case, str(form))
        result += [
            case(benchmark.OURS, partial(form.prepare, ours), compare=True, precompile=not form.autocast),
            case("SDPA, no gate", partial(form.prepare, small_attention.sdpa), precompile=False),
        ]
        if not form.autocast:  # fla does not cast its inputs, so it would be timed in float32.
            result.append(case("fla", partial(form.prepare, fla), compare=True))
    for name, prepare in ((benchmark.OURS, decode_workloads.ours), ("fla", bench_decode.fla)):
        result.append(Case(f"decode: {DECODE}", name, partial(prepare, DECODE), compare=True))
    # fla's backward pass keeps the host for longer than the GPU timer lets it run ahead.
    rows = benchmark.eager_and_gpu(result)
    return [case for case in rows if case.contender != "fla" or "with backward, GPU time" not in case.workload]


if __name__ == "__main__":
    benchmark.main(cases(), Path(__file__).parent / "results" / "eager")
