"""`forward.py` for Hopper. `_common/attention/sm90` does the arithmetic."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.logits import LogitOptions
from ..._common.attention.schedule import Schedule
from ..._common.attention.sm90.forward import ForwardOperands, forward
from ..._common.attention.sm90.jobs import (
    Job,
)
from ..._common.attention.sm90.queues import make_queues
from ..._common.attention.softmax import FinishedRows
from ..._common.attention.splits import Partials
from ..._common.attention.tiles import View
from .blocks import (
    BLOCK,
    LSE,
    SUM_FIELDS,
    UNSPECIALIZED,
    Sizes,
    field,
    sequence_fields,
)
from .key_loader_sm90 import Sources, load_keys


class _Destination(NamedTuple):
    all_sums: gl.tensor
    heads: gl.tensor
    slots: gl.tensor


@gluon.jit
def _save_lse(destination: _Destination, job: Job, rows: gl.tensor, finished: FinishedRows) -> None:
    batch_head = job.batch * destination.heads + job.head
    sums = sequence_fields(destination.all_sums, batch_head, job.place, destination.slots, SUM_FIELDS, BLOCK)
    gl.store(field(sums, LSE) + rows, gl.where(finished.live, finished.lse, float("inf")))


@gluon.jit(do_not_specialize=UNSPECIALIZED)
def forward_kernel_sm90(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: View,
    schedule: Schedule,
    all_sums: gl.tensor,
    plan: gl.tensor,
    partials: Partials,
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
    operands = ForwardOperands(out, schedule, logit_options, window, _Destination(all_sums, heads, slots), partials)
    sources = Sources(sizes, wave, crowded, tokens, splits, schedule, all_sums, plan)
    resident, streamed = (q,), (k, v)
    queues = make_queues(resident, streamed, CONFIG)
    await_earlier_kernels()
    gl.warp_specialize(
        [
            (forward, (queues, operands, gl.constexpr(_save_lse), 0, CONFIG)),
            (forward, (queues, operands, gl.constexpr(_save_lse), 1, CONFIG)),
            (load_keys, (queues, sources, resident, streamed, CONFIG)),
        ],
        [4, 1],
        [CONFIG.registers, CONFIG.loader_registers],
    )
