"""The scoring's operators."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.device import DeviceInfo, device_info
from .._common.dispatch import Backend
from .._common.operators import Operator, Refused
from .._common.sizes import padded_width, round_up
from . import tuning


class Options(NamedTuple):
    max_q_seqlen: int | None
    width: int | None
    """`max_k_seqlen`. An operator is never given `None`."""
    causal: bool
    compress_ratio: int
    trim_causal_tail: bool = False
    return_row_k_seqlens: bool = False
    backend: Backend = None


class FlatOptions(NamedTuple):
    clean: bool
    max_seqlen_k: int = 0
    width_multiple: int = 1
    """The number of columns is rounded up to a multiple of this."""
    backend: Backend = None


class UniformOptions(NamedTuple):
    width: int
    clean: bool
    backend: Backend = None


class ScheduleOptions(NamedTuple):
    heads: int
    max_q_seqlen: int
    backend: Backend = None

    def tiles(self, device: DeviceInfo) -> tuning.Tiles:
        """The keys' layout is not known yet. It decides between rows whose tiles have the same shape."""
        return tuning.select_tiles(device, self.max_q_seqlen * padded_width(self.heads), True)


def _schedule(cu_seqlen_q: Tensor, _k_seqlens: Tensor, options: ScheduleOptions) -> tuple[Tensor]:
    device = device_info(cu_seqlen_q.device)
    programs = device.multiprocessors * options.tiles(device).programs_per_multiprocessor
    return (cu_seqlen_q.new_empty((programs, 3), dtype=torch.int32),)


def _scores(q_s: Tensor, width: int) -> Tensor:
    return q_s.new_empty((q_s.shape[0], width), dtype=torch.float32)


def _scores_and_counts(_q: Tensor, q_s: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return _scores(q_s, others[-1].width), q_s.new_empty((q_s.shape[0],), dtype=torch.int32)


def _flat_scores(_q: Tensor, q_s: Tensor, k: Tensor, *others: Any) -> tuple[Tensor]:
    options = others[-1]
    return (_scores(q_s, round_up(options.max_seqlen_k or k.shape[0], options.width_multiple)),)


PREPARE_SCHEDULE = Operator(
    "prepare_schedule(Tensor cu_seqlen_q, Tensor k_seqlens, int heads, SymInt max_q_seqlen) -> Tensor",
    function="prepare_schedule",
    options=ScheduleOptions,
    outputs=_schedule,
    launcher=f"{__package__}.launch:prepare_schedule",
)
SCORE = Operator(
    "score(Tensor q, Tensor q_s, Tensor k_cache, Tensor k_s_cache, Tensor cu_seqlen_q, Tensor k_seqlens, "
    "Tensor block_offset, SymInt? max_q_seqlen, SymInt width, bool causal, Tensor? raw_k_seqlens, "
    "SymInt compress_ratio, bool trim_causal_tail, Tensor? schedule=None) -> (Tensor, Tensor)",
    function="fp8_index",
    options=Options,
    outputs=_scores_and_counts,
    launcher=f"{__package__}.launch:forward",
    gradient=Refused("gradient"),
    not_in_schema=("return_row_k_seqlens",),
)
SCORE_FLAT = Operator(
    "score_flat(Tensor q, Tensor q_s, Tensor k, Tensor k_s, Tensor starts, Tensor ends, bool clean, "
    "SymInt max_seqlen_k=0, int width_multiple=1) -> Tensor",
    function="fp8_mqa_logits",
    options=FlatOptions,
    outputs=_flat_scores,
    launcher=f"{__package__}.launch:forward_flat",
    gradient=Refused("gradient"),
)
SCORE_UNIFORM = Operator(
    "score_uniform(Tensor q, Tensor q_s, Tensor k_cache, Tensor k_s_cache, Tensor k_seqlens, Tensor block_offset, "
    "Tensor? ends, SymInt width, bool clean) -> Tensor",
    function="fp8_paged_mqa_logits",
    options=UniformOptions,
    outputs=lambda _q, q_s, *others: (_scores(q_s, others[-1].width),),
    launcher=f"{__package__}.launch:forward_uniform",
    gradient=Refused("gradient"),
)
