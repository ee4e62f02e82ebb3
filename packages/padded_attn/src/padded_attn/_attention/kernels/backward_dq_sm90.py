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
from . import row_data as row_layout
from .key_loader_sm90 import Sources, load_keys
from .pattern import Pattern
from .row_data import row_field
from .tile_lists import Mask
from .walk import UNSPECIALIZED, Sizes


class _Destination(NamedTuple):
    row_data: gl.tensor
    row_length: gl.tensor
    heads: gl.tensor


@gluon.jit
def _save_row_data(
    destination: _Destination, job: Job, rows: gl.tensor, bias: gl.tensor, delta: gl.tensor, _sums: gl.tensor
) -> None:
    batch_head, first_row = job.batch * destination.heads + job.head, destination.row_data + job.token
    if job.split == 0:  # A later split may have had no tiles, and so no `delta`.
        gl.store(row_field(first_row, batch_head, destination.row_length, row_layout.BIAS) + rows, bias)
        gl.store(row_field(first_row, batch_head, destination.row_length, row_layout.DELTA) + rows, delta)


@gluon.jit(do_not_specialize=UNSPECIALIZED)
def backward_dq_kernel_sm90(
    q: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: View,
    dq: View,
    schedule: Schedule,
    lse: gl.tensor,
    grad_lse: gl.tensor | None,
    row_data: gl.tensor,
    row_length: gl.tensor,
    key_mask: Mask | None,
    key_lists: gl.tensor | None,
    listed: gl.tensor,
    entries: gl.tensor,
    splits: gl.tensor,
    batch_heads: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    causal_offset: gl.tensor,
    window: gl.tensor | None,
    query_segments: gl.tensor | None,
    key_segments: gl.tensor | None,
    wave: gl.tensor,
    logit_options: LogitOptions,
    CONFIG: gl.constexpr,
) -> None:
    sizes = Sizes(
        batch_heads, heads, group, Pattern(queries, keys, causal_offset, window, query_segments, key_segments)
    )
    operands = DqOperands(out, dq, logit_options, window, _Destination(row_data, row_length, heads), entries)
    sources = Sources(sizes, wave, splits, schedule, key_mask, key_lists, listed, None, lse, grad_lse)
    resident, streamed = (q, grad_out), (k, v)
    queues = make_queues(resident, streamed, CONFIG)
    SINKS: gl.constexpr = logit_options.sinks is not None
    await_earlier_kernels()
    gl.warp_specialize(
        [
            (backward_dq, (queues, operands, gl.constexpr(_save_row_data), 0, CONFIG)),
            (backward_dq, (queues, operands, gl.constexpr(_save_row_data), 1, CONFIG)),
            (load_keys, (queues, sources, resident, streamed, SINKS, CONFIG)),
        ],
        [4, 1],
        [CONFIG.registers, CONFIG.loader_registers],
    )
