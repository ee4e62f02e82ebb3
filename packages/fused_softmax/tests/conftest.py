import pytest

from fused_softmax._common.prepared_call import PreparedCall
from fused_softmax._softmax import partition
from fused_softmax._softmax.kernels.finish import finish_kernel


@pytest.fixture
def full_walks(monkeypatch):
    """Keep walks at the table's length, although the inputs are too small to fill a GPU."""
    monkeypatch.setattr(partition, "_BUSY_WARPS", 1e-6)


@pytest.fixture
def launches(monkeypatch):
    """For each launch of a softmax kernel, the address of each operand, as the prepared call works it out."""
    found, prepare = [], PreparedCall.__init__

    def noting(call, recorder, *arguments):
        prepare(call, recorder, *arguments)
        steps = [step for step in recorder.launches if step.kernel is not finish_kernel]
        places = [[x and recorder.locate(x.pointer) for x in operands(step)] for step in steps]
        call._steps.append(lambda _, at, __: found.extend([x and at[x[0]] + x[1] for x in each] for each in places))

    def operands(step):
        return step.arguments[: step.kernel.arg_names.index("scale")]

    monkeypatch.setattr(PreparedCall, "__init__", noting)
    return found
