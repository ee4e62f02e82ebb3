"""Times the first training call with nothing compiled, and then the first calls at two other lengths, in seconds."""

from pathlib import Path

from workloads import unpadded_causal

from kernel_shared.small_attention import first_calls_main

if __name__ == "__main__":
    first_calls_main(unpadded_causal, Path(__file__).parent / "results" / "first_call")
