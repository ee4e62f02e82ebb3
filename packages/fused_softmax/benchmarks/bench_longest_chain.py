"""Finds the longest chain for which a full-size block of ESMFold's trunk fits in the GPU's memory, patched and not.

Each figure is a length that ran, in bfloat16 and without chunks, and a chain at most 1/32 longer ran out of memory.
Nothing else may use the GPU meanwhile.
"""

import gc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from bench_esmfold import patched, prepared

from kernel_shared import benchmark
from kernel_shared.measure import Case, import_before_forking

SHORTEST = 256
# A run near the limit takes seconds, so there are few. Five leave the lengths that an H100 reaches multiples of 32.
BISECTIONS = 5


def block(size: int, training: bool) -> Callable[[], object]:
    return prepared(size, torch.bfloat16, None, training)


def fits(size: int, training: bool) -> bool:
    gc.collect()  # The last failure's traceback may still hold its tensors.
    torch.cuda.empty_cache()
    try:
        block(size, training)()
        torch.cuda.synchronize()
    except torch.OutOfMemoryError:
        return False
    return True


def longest(runs: Callable[[int], bool]) -> int:
    """Doubles the length until it fails, so that no upper bound is assumed, and then bisects."""
    if not runs(SHORTEST):
        raise RuntimeError(f"even {SHORTEST} residues do not fit")
    ran = SHORTEST
    while runs(2 * ran):
        ran *= 2
    failed = 2 * ran
    for _ in range(BISECTIONS):
        middle = (ran + failed) // 2
        ran, failed = (middle, failed) if runs(middle) else (ran, middle)
    return ran


def search(training: bool) -> Callable[[], int]:
    return partial(longest, partial(fits, training=training))


def result_of(call: Callable[[], int]) -> float:
    """In place of a timer."""
    return call()


def cases() -> list[Case]:
    result = []
    for task, training in (("training", True), ("inference", False)):
        label, prepare = f"bfloat16, {task}, most residues", partial(search, training)
        result += [
            Case(label, benchmark.OURS, prepare, result_of, patched, precompile=partial(block, SHORTEST, training)),
            Case(label, "transformers", prepare, result_of, precompile=False),
        ]
    return result


if __name__ == "__main__":
    import_before_forking("transformers.models.esm.modeling_esmfold")
    benchmark.main(cases(), Path(__file__).parent / "results" / "longest_chain")
