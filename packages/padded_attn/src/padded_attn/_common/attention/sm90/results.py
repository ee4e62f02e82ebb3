# A copy of shared/src/kernel_shared/copied/attention/sm90/results.py. Edit that file and run `nox -s sync`.
"""How a math warpgroup reaches its rows of a tensor in global memory. Results come in parts: see `products.py`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...layouts import as_rows_of, memory_layout
from ..tiles import Head
from .jobs import GROUP_ROWS, Job


@gluon.jit
def is_stored(job: Job, rows: gl.tensor) -> gl.tensor:
    return (rows >= job.first_row) & (rows < job.stop_row)


@gluon.jit
def row_addresses(
    head: Head, job: Job, GROUP: gl.constexpr, SIZE: gl.constexpr, FIRST: gl.constexpr, COLUMNS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Pointers to one part of this warpgroup's rows of `head`, which starts at the job's token, and which exist."""
    rows = GROUP * GROUP_ROWS + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, memory_layout(COLUMNS)))[:, None]
    features = FIRST + gl.arange(0, COLUMNS, gl.SliceLayout(0, memory_layout(COLUMNS)))[None, :]
    exists = is_stored(job, rows)
    if SIZE < FIRST + COLUMNS:
        exists &= features < SIZE
    return head.pointer + rows * head.token_stride + features, exists


@gluon.jit
def store_result(
    head: Head, job: Job, result: gl.tuple, live: gl.tensor, GROUP: gl.constexpr, SIZE: gl.constexpr
) -> None:
    """Store `result`, with zeros in the rows that are not `live`."""
    for index in gl.static_range(len(result)):
        part = result[index]
        pointers, exists = row_addresses(head, job, GROUP, SIZE, index * result[0].shape[1], part.shape[1])
        values = gl.convert_layout(part.to(head.pointer.dtype.element_ty), memory_layout(part.shape[1]))
        # Two stores take fewer instructions than choosing every element.
        gl.store(pointers, values, exists & as_rows_of(live, values))
        gl.store(pointers, gl.zeros_like(values), exists & ~as_rows_of(live, values))


@gluon.jit
def store_split_result(
    entries: gl.tensor, job: Job, result: gl.tuple, live: gl.tensor, GROUP: gl.constexpr, ENTRY_WIDTH: gl.constexpr
) -> None:
    """The same for a job that is one of several splits. In float32, four threads cover 32 bytes as they are."""
    for index in gl.static_range(len(result)):
        part = result[index]
        rows = GROUP * GROUP_ROWS + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, part.type.layout))[:, None]
        features = index * result[0].shape[1] + gl.arange(0, part.shape[1], gl.SliceLayout(0, part.type.layout))
        pointers = entries + (job.first_entry + rows * job.entry_stride) * ENTRY_WIDTH + features[None, :]
        gl.store(pointers, gl.where(as_rows_of(live, part), part, 0.0), is_stored(job, rows))
