"""Times the first training call with nothing compiled, and then the first calls at two other lengths, in seconds."""

from functools import partial
from pathlib import Path

from workloads import with_slow_gates

from forgetting_attn import parallel_forgetting_attn
from kernel_shared.small_attention import first_calls_main

if __name__ == "__main__":
    ours = partial(with_slow_gates, parallel_forgetting_attn)
    first_calls_main(ours, Path(__file__).parent / "results" / "first_call")
