# A copy of shared/src/kernel_shared/copied/attention/pipelines.py. Edit that file and run `nox -s sync`.
"""The host's side of the Hopper kernels in `_kernels/sm90`. Gluon itself is imported at their first launch."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..device import DeviceInfo, device_info
from ..gluon import has_gluon
from .views import padded_width, suits_tma, tma_layout

RESIDENT_TOKENS = 128
SCHEDULE_HEADER = 4
"""The words of a schedule that precede its marks."""

# Three warpgroups share the register file equally at first, and then the loader's gives most of its share away.
FIRST_REGISTERS = 168
BACKWARD_OPTIONS = {"num_warps": 4, "maxnreg": FIRST_REGISTERS, "enable_fp_fusion": True}
FORWARD_OPTIONS = BACKWARD_OPTIONS | {"enable_fp_fusion": False}  # `_kernels/sm90/attend.py` says why.


class Pipeline(NamedTuple):
    """A row of a tile table."""

    step: int
    """The tokens of a streamed tile: 64 or 128."""
    first_stages: int
    """Buffers for k, or for q in the keys' kernel."""
    second_stages: int
    """Buffers for v, or for the incoming gradient."""
    resident_stages: int = 1
    registers: int = 232
    """For each thread of the math warpgroups: 232 or 240. The loader gets what is left."""
    in_registers: bool = False
    """Whether the resident tiles move to registers, which saves shared memory's bandwidth."""
    optimistic: bool = False
    """Forward pass in bf16 only: try the softmax without a running maximum first."""


class Setup(NamedTuple):
    """What a Hopper kernel is compiled for, beside its `Spec`. It starts with a `Pipeline`'s fields."""

    step: int
    first_stages: int
    second_stages: int
    resident_stages: int
    registers: int
    in_registers: bool
    optimistic: bool
    gated: bool
    retry: int = 0


class Shape(NamedTuple):
    """What the choice of a tile table's row depends on."""

    device: DeviceInfo
    dtype: torch.dtype
    width: int
    """The larger of the two padded head sizes, and at least 64. It is the key of every table."""
    queries: int
    keys: int
    can_pipeline: bool


def shape_of(q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Shape:
    device, width = device_info(q.device), max(64, padded_width(max(q.shape[3], v.shape[3])))
    # Compiling Gluon for another GPU would abort the process.
    can_pipeline = device.is_hopper and has_gluon() and min(q.shape[3], v.shape[3]) > 32
    can_pipeline = can_pipeline and all(map(suits_tma, (q, k, v, *others)))
    return Shape(device, q.dtype, width, q.shape[1], k.shape[1], can_pipeline)


def forward_setups(pipeline: Pipeline, dtype: torch.dtype, gated: bool) -> list[Setup]:
    """One for each launch of the forward kernel."""
    careful = Setup(*pipeline, gated)._replace(optimistic=False)
    if pipeline.optimistic and dtype == torch.bfloat16:
        return [careful._replace(optimistic=True), careful._replace(retry=1)]
    return [careful]


def new_schedule(like: Tensor, marks: int = 0) -> Tensor:
    return like.new_zeros(SCHEDULE_HEADER + marks, dtype=torch.int32)


def grid(like: Tensor, jobs: int) -> tuple[int]:
    return (min(jobs, device_info(like.device).multiprocessors),)


def resident_descriptors(*tensors: Tensor) -> list[Any]:
    return streamed_descriptors(RESIDENT_TOKENS // 2, *tensors)


def streamed_descriptors(rows: int, *tensors: Tensor) -> list[Any]:
    descriptor, layout = _descriptor_type_and_layout()
    return [descriptor(x, *tma_layout(x), [1, 1, rows, padded_width(x.shape[3])], layout) for x in tensors]


@functools.cache
def _descriptor_type_and_layout() -> tuple[Any, Any]:
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    return TensorDescriptor, NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)
