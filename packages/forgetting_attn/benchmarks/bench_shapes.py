"""Times calls with few jobs, and rows of short packed sequences. Times are in ms."""

from functools import partial
from pathlib import Path

from workloads import FEW_JOBS, PACKED, forward, forward_and_backward, in_sequences

from forgetting_attn import parallel_forgetting_attn
from kernel_shared import benchmark
from kernel_shared.measure import Case


def cases() -> list[Case]:
    result = []
    for workload in FEW_JOBS:
        for name, timed in (("forward", forward), ("with backward", forward_and_backward)):
            prepare = partial(timed, parallel_forgetting_attn, workload)
            result.append(Case(f"{workload}, {name}", benchmark.OURS, prepare))
    for length in (8, 64, 180, 257, 512):
        label = f"{PACKED}, in sequences of {length}, with backward"
        packed = partial(in_sequences, length, forward_and_backward, PACKED)
        result.append(Case(label, benchmark.OURS, packed))
        result.append(Case(f"{label}, peak MiB", benchmark.OURS, packed, benchmark.peak_mib, precompile=False))
    return result


if __name__ == "__main__":
    benchmark.main(cases(), Path(__file__).parent / "results" / "shapes")
