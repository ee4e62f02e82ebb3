"""`forward.py` for Hopper. `_common/attention/sm90` does the arithmetic."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..._common.attention.early_start import await_earlier_kernels
from ..._common.attention.logits import LOG2_E, LogitOptions
from ..._common.attention.schedule import Schedule
from ..._common.attention.sm90.forward import ForwardOperands, forward
from ..._common.attention.sm90.jobs import (
    Job,
)
from ..._common.attention.sm90.queues import make_queues
from ..._common.attention.softmax import FinishedRows
from ..._common.attention.splits import Partials
from ..._common.attention.tiles import View
from .key_loader_sm90 import Sources, load_keys
from .pattern import Pattern
from .tile_lists import Mask
from .walk import UNSPECIALIZED, Sizes


class _Destination(NamedTuple):
    lse: gl.tensor
    queries: gl.tensor
    heads: gl.tensor


@gluon.jit
def _save_lse(destination: _Destination, job: Job, rows: gl.tensor, finished: FinishedRows) -> None:
    offsets = (job.batch.to(gl.int64) * destination.queries + job.token + rows) * destination.heads + job.head
    lse = gl.where(finished.live, finished.lse * (1 / LOG2_E), float("-inf"))
    gl.store(destination.lse + offsets, lse, rows < job.stop_row)


@gluon.jit(do_not_specialize=UNSPECIALIZED)
def forward_kernel_sm90(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: View,
    lse: gl.tensor,
    schedule: Schedule,
    query_mask: Mask | None,
    key_mask: Mask | None,
    key_lists: gl.tensor | None,
    listed: gl.tensor,
    partials: Partials,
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
    operands = ForwardOperands(out, schedule, logit_options, window, _Destination(lse, queries, heads), partials)
    sources = Sources(sizes, wave, splits, schedule, key_mask, key_lists, listed, query_mask, None, None)
    resident, streamed = (q,), (k, v)
    queues = make_queues(resident, streamed, CONFIG)
    SINKS: gl.constexpr = logit_options.sinks is not None
    await_earlier_kernels()
    gl.warp_specialize(
        [
            (forward, (queues, operands, gl.constexpr(_save_lse), 0, CONFIG)),
            (forward, (queues, operands, gl.constexpr(_save_lse), 1, CONFIG)),
            (load_keys, (queues, sources, resident, streamed, SINKS, CONFIG)),
        ],
        [4, 1],
        [CONFIG.registers, CONFIG.loader_registers],
    )
