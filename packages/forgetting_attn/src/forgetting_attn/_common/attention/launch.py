# A copy of shared/src/kernel_shared/copied/attention/launch.py. Edit that file and run `nox -s sync`.
"""Launches any of the three attention kernels, in its portable form or its Hopper one.

Each holds tiles of some tensors, the *resident* ones, and *streams* two others past them. Its parameters are those
tensors, then the others that it addresses by tiles, and then whatever its package passes by name. A portable kernel
also takes `first_descriptor` and `second_descriptor`, and a Hopper kernel takes `schedule`.
"""

import functools
import pkgutil
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..recorder import Recorder
from ..sizes import ceil_div
from .config import RESIDENT_TOKENS, Pipeline, Problem, Tiles, make_config, padded_width, suits_tma, used_strides
from .splits import STATISTICS, Partials
from .tiles import View

# Three warpgroups share the register file equally at first, and then the loader's gives most of its share away.
FIRST_REGISTERS = 168
# Half of an H100's L2 cache, which is what one of its two partitions holds.
_WAVE_BYTES = 24 << 20

_find_kernel = functools.cache(pkgutil.resolve_name)  # Gluon is imported only if it is used.


def launch_attention(
    recorder: Recorder,
    package: str,
    name: Literal["forward", "backward_dq", "backward_dkdv"],
    problem: Problem,
    row: Tiles | Pipeline,
    *,
    resident: Sequence[Tensor],
    streamed: tuple[Tensor, Tensor],
    others: Sequence[Tensor],
    resident_tokens: int,
    schedule: Tensor | None,
    gated: bool,
    **arguments: Any,
) -> None:
    """Launch `<name>_kernel` of `<package>.kernels.<name>`, or its twin that ends in `_sm90`.

    A program or a job takes one tile of one head's `resident_tokens`, or one of its `splits` if there are any.
    """
    keys_resident = name == "backward_dkdv"
    block_resident, block_streamed = block_sizes(row, keys_resident)
    blocks = (block_streamed, block_resident) if keys_resident else (block_resident, block_streamed)
    config = make_config(problem, *blocks, *resident, *streamed, *others)
    optimistic = row.optimistic and name == "forward" and problem.dtype == torch.bfloat16
    jobs = problem.batch * resident[0].shape[2] * ceil_div(resident_tokens, block_resident) * arguments.get("splits", 1)
    wave = _heads_per_wave(*streamed)
    arguments["wave"] = ceil_div(wave, problem.group) if keys_resident else wave * problem.group
    arguments["enable_fp_fusion"] = name != "forward"  # `softmax.py` says why.

    if isinstance(row, Tiles):
        tma = row.tma and all(map(suits_tma, streamed))
        first, second = (TensorDescriptor(x, *_tma_layout(x, block_streamed)) if tma else None for x in streamed)
        recorder.launch(
            _find_kernel(f"{package}.kernels.{name}:{name}_kernel"),
            jobs,
            *map(view, (*resident, *streamed, *others)),
            **arguments,
            first_descriptor=first,
            second_descriptor=second,
            CONFIG=config._replace(optimistic=optimistic),
            num_warps=row.warps,
            num_stages=row.stages,
        )
        return

    if not problem.can_pipeline:
        raise ValueError(f"{row} was selected, but the Hopper kernels cannot run {problem}")
    descriptors = [_gluon_descriptor(x, RESIDENT_TOKENS // 2) for x in resident]
    descriptors += [_gluon_descriptor(x, block_streamed) for x in streamed]
    # The backward pass gives each query minus its log-sum-exp as a bias.
    biased = config._replace(resident_bias=gated or name == "backward_dq", streamed_bias=gated or keys_resident)
    careful = biased._replace(**row._replace(optimistic=False)._asdict())
    for config in (careful._replace(optimistic=True), careful._replace(retry=True)) if optimistic else (careful,):
        recorder.launch(
            _find_kernel(f"{package}.kernels.{name}_sm90:{name}_kernel_sm90"),
            min(jobs, problem.device.multiprocessors),
            *descriptors,
            *map(view, others),
            **arguments,
            schedule=schedule,
            CONFIG=config,
            num_warps=4,
            maxnreg=FIRST_REGISTERS,
        )


def block_sizes(row: Tiles | Pipeline, keys_resident: bool = False) -> tuple[int, int]:
    """The tokens of a resident tile, and of a streamed one."""
    if isinstance(row, Pipeline):
        return RESIDENT_TOKENS, row.block_streamed
    return (row.block_keys, row.block_queries) if keys_resident else (row.block_queries, row.block_keys)


def view(tensor: Tensor) -> View:
    return View(tensor, *used_strides(tensor))


def empty_partials(recorder: Recorder, entries: int, value_width: int) -> Partials:
    return Partials(*[recorder.empty((entries, size), torch.float32) for size in (value_width, STATISTICS.value)])


def with_length(tensor: Tensor, length: int) -> Tensor:
    """A stand-in that differs only in its tokens, for `Recorder.expect`."""
    shape = (tensor.shape[0], length, *tensor.shape[2:])
    return torch.empty_strided(shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def vectorizable(recorder: Recorder, grad_out: Tensor) -> Tensor:
    """The gradient of `out.sum()` has strides of 0. Each tile is read many times, so a copy repays itself."""
    return grad_out if grad_out.stride(3) == 1 else recorder.contiguous(grad_out)


def _heads_per_wave(first: Tensor, second: Tensor) -> int:
    """How many heads of these two tensors fit in the L2 cache together."""
    batch, tokens, heads, size = first.shape
    return max(1, min(_WAVE_BYTES // (tokens * (size + second.shape[3]) * first.itemsize), batch * heads))


def _tma_layout(tensor: Tensor, block_tokens: int) -> tuple[list[int], list[int], list[int]]:
    """Shape, strides and block as `[B, H, T, D]`, since Triton drops only a block's leading unit axes for free."""
    batch, tokens, heads, size = tensor.shape
    batch_stride, token_stride, head_stride, _ = (stride or 16 for stride in used_strides(tensor))
    block = [1, 1, block_tokens, padded_width(size)]
    return [batch, heads, tokens, size], [batch_stride, head_stride, token_stride, 1], block


def _gluon_descriptor(tensor: Tensor, block_tokens: int) -> Any:
    descriptor, layout = _gluon_descriptor_type_and_layout()
    return descriptor(tensor, *_tma_layout(tensor, block_tokens), layout)


@functools.cache
def _gluon_descriptor_type_and_layout() -> tuple[Any, Any]:
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    return TensorDescriptor, NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)
