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
from ..interpreter import is_interpreted
from ..sizes import ceil_div, padded_width
from ..strides import suits_tma, used_strides

RESIDENT_TOKENS = 128
"""The tokens that one job of a Hopper kernel holds."""
BRIEF_PAIRS = 5e7
"""Of a query and a key that it sees. A forward pass over this many takes 50 to 80 us on an H100."""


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
    causal: bool
    has_wide_rows: bool
    """Whether features are contiguous, and more than 32. A tile's rows in shared memory then have 128 bytes or more."""
    window: int | None = None
    """How many keys a query can see, if the call limits how far back it looks."""
    segmented: bool = False
    softcap: bool = False
    bias: bool = False
    dropout: bool = False

    @property
    def has_steps_for_pairs(self) -> bool:
        """Whether each logit takes further steps, which need registers."""
        return self.softcap or self.bias or self.dropout

    @property
    def width(self) -> int:
        """The key of the portable kernels' tile tables."""
        return max(64, padded_width(max(self.key_size, self.value_size)))

    @property
    def pipelined_width(self) -> int:
        """The key of the Hopper kernels' tables: 64, 128, 192 or 256. Those for 192 need values of at most 128."""
        return 192 if 128 < self.key_size <= 192 and self.value_size <= 128 else self.width

    @property
    def visible_share(self) -> float:
        """Of all pairs of a query and a key, going by the causal limit, and the window as a job's tiles cover it."""
        share = 1 - min(self.queries / self.keys, 1) / 2 if self.causal else 1
        return share if self.window is None else min(share, (self.window + RESIDENT_TOKENS) / self.keys)

    @property
    def is_brief(self) -> bool:
        """Whether a further launch would cost more than an optimistic softmax or a balanced schedule could save."""
        return self.batch * self.heads * self.queries * self.keys * self.visible_share < BRIEF_PAIRS

    def count_rounds(self, tokens: int) -> float:
        """The Hopper jobs for each multiprocessor, if every query head has this many resident tokens."""
        return self.batch * self.heads * ceil_div(tokens, RESIDENT_TOKENS) / self.device.multiprocessors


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
    """The tokens of a streamed tile: 32, 64 or 128."""
    first_stages: int
    """Buffers for k, or for q if keys are resident."""
    second_stages: int
    """Buffers for v, or for the incoming gradient."""
    resident_stages: int = 1
    registers: int = 232
    """For each thread of the math warpgroups: 224 to 240, or 104 with two `programs`. The loader gets what is left."""
    in_registers: bool = False
    """Whether the resident tiles move to registers, which saves shared memory's bandwidth."""
    optimistic: bool = False
    """The forward pass in bf16 only: try the softmax without a running maximum first."""
    programs: int = 1
    """On each multiprocessor. With two, one hides the start and the end of the other's jobs."""
    gradients: str = "kv"
    """Those that the keys' kernel gives. With "q" no other kernel is needed. "k,v" is one launch for each."""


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
    pair_bias: bool = False
    """Whether the caller gave a bias."""
    # The rest is for the Hopper kernels. It starts with a `Pipeline`'s fields.
    block_streamed: int = 0
    first_stages: int = 0
    second_stages: int = 0
    resident_stages: int = 0
    registers: int = 0
    in_registers: bool = False
    programs: int = 0
    loader_registers: int = 0
    with_dq: bool = False
    with_dk: bool = False
    with_dv: bool = False
    key_columns: int = 0
    value_columns: int = 0
    """The features that the matmuls cover. See `pipelined_columns`."""
    resident_bias: bool = False
    streamed_bias: bool = False
    """Whether the loader gives a BIAS for each token of that side. See `sm90/jobs.py`."""
    labels: bool = False
    indices: bool = False
    """Whether it gives a LABEL, and a START."""
    bias_keys_adjacent: bool = False
    """Whether the caller's bias has a key stride of 1, which the second warpgroup would otherwise not know."""
    trailing_masks: bool = False
    """Whether a job of the forward pass may also end with masked tiles."""


def gives_dq(row: Tiles | Pipeline) -> bool:
    """For a row of the keys' kernel."""
    return isinstance(row, Pipeline) and "q" in row.gradients


def has_hopper_kernels(device: DeviceInfo, dtype: torch.dtype) -> bool:
    """Compiling Gluon for another GPU would abort the process."""
    return device.is_hopper and has_gluon() and dtype.itemsize == 2


def describe(device: DeviceInfo, q: Tensor, k: Tensor, v: Tensor, *others: Tensor, causal: bool = True) -> Problem:
    """`others` are further tensors that a Hopper kernel would copy with the TMA unit."""
    batch, queries, heads, key_size = q.shape
    _, keys, key_heads, value_size = v.shape
    can_pipeline = has_hopper_kernels(device, q.dtype) and all(map(suits_tma, (q, k, v, *others)))
    sizes = (batch, heads, heads // key_heads, queries, keys, key_size, value_size)
    has_wide_rows = min(key_size, value_size) > 32 and all(x.stride(3) == 1 for x in (q, k, v, *others))
    return Problem(device, q.dtype, *sizes, can_pipeline, causal, has_wide_rows)


def make_config(problem: Problem, block_queries: int, block_keys: int, *tensors: Tensor, **others: Any) -> Config:
    """`tensors` are all those that the kernel addresses."""
    alignment = math.gcd(8, *[stride for tensor in tensors for stride in used_strides(tensor)[:3]])
    sizes = (problem.key_size, padded_width(problem.key_size), problem.value_size, padded_width(problem.value_size))
    precision = _precision(problem, block_queries)
    return Config(block_queries, block_keys, *sizes, alignment, precision)._replace(pair_bias=problem.bias, **others)


def _precision(problem: Problem, block_queries: int) -> str:
    """A float32 number is the sum of three bf16 ones, and six of their nine products give float32's accuracy.

    That is as much work for the tensor cores as three TF32 products, and on an H100 is both faster and more accurate.
    For just a few queries, splitting the keys would cost more than multiplying them exactly.
    """
    if problem.dtype != torch.float32:
        return "ieee"
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    return "bf16x6" if block_queries >= 16 and problem.device.has_bf16 and not is_interpreted() else "ieee"


def pipelined_columns(size: int) -> int:
    """A head's features for the Hopper kernels: whole parts of 64, and perhaps a last one of 16 or 32.

    Beyond 192 a whole 256 takes no more shared memory, and needs only one matmul.
    """
    whole, rest = divmod(size, 64)
    columns = 64 * whole + (padded_width(rest) if rest else 0)
    return 256 if columns > 192 else columns


def part_width(columns: int) -> int:
    """Of the buffers in shared memory that hold so many `pipelined_columns`."""
    return columns if columns in (128, 256) else 64
