"""`backward_dq.py` for Hopper. `_common/attention/sm90` does the arithmetic."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.logits import LogitOptions
from ..._common.attention.schedule import Schedule
from ..._common.attention.sm90.backward_dq import DqOperands, backward_dq
from ..._common.attention.sm90.jobs import (
    Job,
)
from ..._common.attention.sm90.queues import make_queues
from ..._common.attention.tiles import View
from . import blocks
from .blocks import (
    BLOCK,
    ROW_FIELDS,
    UNSPECIALIZED,
    Sizes,
    sequence_fields,
)
from .key_loader_sm90 import Sources, load_keys


class _Destination(NamedTuple):
    all_rows: gl.tensor
    row_sums: gl.tensor
    heads: gl.tensor
    slots: gl.tensor
    first_query: gl.tensor


@gluon.jit
def _save_row_data(
    destination: _Destination, job: Job, rows: gl.tensor, bias: gl.tensor, delta: gl.tensor, row_sum: gl.tensor
) -> None:
    all_rows, row_sums, heads, slots, first_query = destination
    batch_head, split = job.batch * heads + job.head, job.split
    row_data = sequence_fields(all_rows, batch_head, job.place, slots, ROW_FIELDS, BLOCK)
    own_row_sums = blocks.split_row_sums(row_sums, batch_head, job.place, slots, first_query, split, job.splits)
    blocks.store_row_data(row_data, own_row_sums, rows, bias, delta, row_sum, split, job.splits)


@gluon.jit(do_not_specialize=UNSPECIALIZED)
def backward_dq_kernel_sm90(
    q: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: View,
    dq: View,
    schedule: Schedule,
    all_sums: gl.tensor,
    plan: gl.tensor,
    all_rows: gl.tensor,
    entries: gl.tensor,
    row_sums: gl.tensor,
    batch_heads: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    slots: gl.tensor,
    first_query: gl.tensor,
    window: gl.tensor,
    wave: gl.tensor,
    crowded: gl.tensor,
    tokens: gl.tensor,
    splits: gl.tensor,
    logit_options: LogitOptions,
    CONFIG: gl.constexpr,
) -> None:
    sizes = Sizes(batch_heads, heads, group, slots, first_query, window)
    destination = _Destination(all_rows, row_sums, heads, slots, first_query)
    operands = DqOperands(out, dq, logit_options, window, destination, entries)
    sources = Sources(sizes, wave, crowded, tokens, splits, schedule, all_sums, plan)
    resident, streamed = (q, grad_out), (k, v)
    queues = make_queues(resident, streamed, CONFIG)
    await_earlier_kernels()
    gl.warp_specialize(
        [
            (backward_dq, (queues, operands, gl.constexpr(_save_row_data), 0, CONFIG)),
            (backward_dq, (queues, operands, gl.constexpr(_save_row_data), 1, CONFIG)),
            (load_keys, (queues, sources, resident, streamed, CONFIG)),
        ],
        [4, 1],
        [CONFIG.registers, CONFIG.loader_registers],
    )
