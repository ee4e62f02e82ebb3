"""Times the Hopper tables' rows with `prefetch` and `fence` switched on. Run it once `tune.py` has set the rest."""

from functools import partial

from tune import backward
from workloads import LARGE, forward

from fused_softmax import _tuning, fused_softmax
from kernel_shared import sweep
from kernel_shared.compile_only import GPUS
from kernel_shared.measure import Case


def cases() -> list[Case]:
    result = []
    for workload in LARGE:
        for name, prepare in (("forward", partial(forward, fused_softmax)), ("backward", backward)):
            alignment = 1 if workload.size % 2 else 2
            row = _tuning.select_tiles(GPUS["sm90"], workload.size, alignment, name == "backward")._replace(stages=1)
            switches = ((True, False), (False, True), (True, True))
            rows = [row._replace(prefetch=prefetch, fence=fence) for prefetch, fence in switches]
            label = f"{workload}, {name}"
            result += sweep.candidates(label, partial(prepare, workload), _tuning, "select_tiles", rows)
    return result


if __name__ == "__main__":
    sweep.main(cases())
