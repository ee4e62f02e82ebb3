import pytest

from fused_softmax._common import prepared_call
from fused_softmax._common.prepared_call import PreparedCall
from fused_softmax._common.recorder import Launch
from fused_softmax._softmax import partition
from fused_softmax._softmax.kernels.finish import finish_kernel


@pytest.fixture
def full_walks(monkeypatch):
    """Keep walks at the table's length, although the inputs are too small to fill a GPU."""
    monkeypatch.setattr(partition, "_BUSY_WARPS", 1e-6)


@pytest.fixture
def launches(monkeypatch):
    """For each launch of a softmax kernel, the address of each operand, as the prepared call works it out."""
    found, kernel_launches, prepare, run = [], {}, PreparedCall.__init__, prepared_call._bound_steps

    def noting(call, recorder, *arguments):
        prepare(call, recorder, *arguments)
        steps = [step for step in recorder.steps if isinstance(step, Launch) and step.kernel is not finish_kernel]
        kernel_launches[call] = [[x and recorder.locate(x.pointer) for x in operands(step)] for step in steps]

    def operands(step):
        return step.arguments[: step.kernel.arg_names.index("scale")]

    def running(call, stream, *addresses):
        for places in kernel_launches[call]:
            found.append([place and addresses[place[0]] + place[1] for place in places])
        return run(call, stream, *addresses)

    monkeypatch.setattr(PreparedCall, "__init__", noting)
    monkeypatch.setattr(prepared_call, "_bound_steps", running)
    return found
