"""Times the Hopper tables' rows with `prefetch`, `fence` and longer walks. Run it after `tune.py`."""

from functools import partial

from tune import backward
from workloads import LARGE, forward

from fused_softmax import _tuning, fused_softmax
from fused_softmax._device import DeviceInfo
from kernel_shared import sweep
from kernel_shared.measure import Case

# Asking the GPU itself would stop the sweep from forking.
HOPPER = DeviceInfo("nvidia", (9, 0), shared_memory=0, multiprocessors=0)


def cases() -> list[Case]:
    result = []
    for workload in LARGE:
        for name, prepare in (("forward", partial(forward, fused_softmax)), ("backward", backward)):
            alignment = 1 if workload.size % 2 else 2
            row = _tuning.select_tiles(HOPPER, workload.size, alignment, name == "backward")._replace(stages=1)
            switches = ((True, False), (False, True), (True, True))
            rows = [row._replace(prefetch=prefetch, fence=fence) for prefetch, fence in switches]
            rows += [row._replace(most_steps=2 * row.most_steps, prefetch=prefetch) for prefetch in (False, True)]
            label = f"{workload}, {name}"
            result += sweep.candidates(label, partial(prepare, workload), _tuning, "select_tiles", rows)
    return result


if __name__ == "__main__":
    sweep.main(cases())
