# A copy of shared/src/kernel_shared/copied/layouts.py. Edit that file and run `nox -s sync`.
"""How a Hopper warpgroup holds the 64 rows of a matmul's result."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def result_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def memory_layout(columns: int) -> gl.DistributedLinearLayout:
    """A result's layout after one exchange between neighbouring threads, so that each has four adjacent columns."""
    registers = [[0, 1], [0, 2], [8, 0], *([0, 1 << bit] for bit in range(4, columns.bit_length() - 1))]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def as_rows_of(values: gl.tensor, tile: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, tile.type.layout))[:, None]
