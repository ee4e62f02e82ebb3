# A copy of shared/src/kernel_shared/copied/attention/config.py. Edit that file and run `nox -s sync`.
"""The records that describe an attention launch.

A `Problem` is what the caller asked for. A package's `tuning.py` answers it with a row of a tile table: `Tiles` for a
portable kernel, or a `Pipeline` for a Hopper one. The two together give the `Config` that the kernel is compiled for.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..device import DeviceInfo
from ..gluon import has_gluon
from ..sizes import next_power_of_two

RESIDENT_TOKENS = 128
"""The tokens that one job of a Hopper kernel holds."""


class Problem(NamedTuple):
    device: DeviceInfo
    dtype: torch.dtype
    batch: int
    heads: int
    group: int
    """The query heads that share a key head."""
    queries: int
    keys: int
    key_size: int
    value_size: int
    can_pipeline: bool
    """Whether the Hopper kernels can run it, however slowly."""

    @property
    def width(self) -> int:
        """The key of every tile table."""
        return max(64, padded_width(max(self.key_size, self.value_size)))


class Tiles(NamedTuple):
    block_queries: int
    block_keys: int
    warps: int
    stages: int
    tma: bool = False
    optimistic: bool = False
    """forgetting_attn's forward pass in bf16 only: try the softmax without a running maximum first."""


class Pipeline(NamedTuple):
    block_streamed: int
    """The tokens of a streamed tile: 64 or 128."""
    first_stages: int
    """Buffers for k, or for q if keys are resident."""
    second_stages: int
    """Buffers for v, or for the incoming gradient."""
    resident_stages: int = 1
    registers: int = 232
    """For each thread of the math warpgroups: 232 or 240. The loader gets what is left."""
    in_registers: bool = False
    """Whether the resident tiles move to registers, which saves shared memory's bandwidth."""
    optimistic: bool = False
    """The forward pass in bf16 only: try the softmax without a running maximum first."""


class Config(NamedTuple):
    block_queries: int
    block_keys: int
    key_size: int
    key_width: int
    """`key_size`, padded to a size that `tl.dot` takes."""
    value_size: int
    value_width: int
    alignment: int
    """Divides every batch, token and head stride."""
    precision: str
    optimistic: bool = False
    # The rest is for the Hopper kernels. It starts with a `Pipeline`'s fields.
    block_streamed: int = 0
    first_stages: int = 0
    second_stages: int = 0
    resident_stages: int = 0
    registers: int = 0
    in_registers: bool = False
    resident_bias: bool = False
    streamed_bias: bool = False
    """Whether the loader gives a BIAS for each token of that side. See `sm90/jobs.py`."""
    retry: bool = False
    """Whether to do only the jobs that an optimistic launch marked."""


def describe(device: DeviceInfo, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Problem:
    """`others` are further tensors that a Hopper kernel would copy with the TMA unit."""
    batch, queries, heads, key_size = q.shape
    _, keys, key_heads, value_size = v.shape
    # Compiling Gluon for another GPU would abort the process.
    can_pipeline = device.is_hopper and has_gluon() and q.itemsize == 2 and min(key_size, value_size) > 32
    can_pipeline = can_pipeline and all(map(suits_tma, (q, k, v, *others)))
    return Problem(device, q.dtype, batch, heads, heads // key_heads, queries, keys, key_size, value_size, can_pipeline)


def make_config(problem: Problem, block_queries: int, block_keys: int, *tensors: Tensor, **others: Any) -> Config:
    """`tensors` are all those that the kernel addresses."""
    alignment = math.gcd(8, *[stride for tensor in tensors for stride in used_strides(tensor)[:3]])
    tf32 = problem.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    sizes = (problem.key_size, padded_width(problem.key_size), problem.value_size, padded_width(problem.value_size))
    return Config(block_queries, block_keys, *sizes, alignment, "tf32" if tf32 else "ieee")._replace(**others)


def padded_width(size: int) -> int:
    return max(16, next_power_of_two(size))


def used_strides(tensor: Tensor) -> tuple[int, int, int, int]:
    # The stride of an axis of size 1 is arbitrary, and must not spoil the alignment or select another variant.
    batch, tokens, heads, _ = tensor.shape
    batch_stride, token_stride, head_stride, feature_stride = tensor.stride()
    return batch_stride * (batch > 1), token_stride * (tokens > 1), head_stride * (heads > 1), feature_stride


def suits_tma(tensor: Tensor) -> bool:
    *outer, inner = tensor.stride()
    return (
        inner == 1
        and tensor.data_ptr() % 16 == 0
        and all(
            size == 1 or (stride > 0 and stride * tensor.itemsize % 16 == 0)
            for size, stride in zip(tensor.shape, outer, strict=False)
        )
    )
