# A copy of shared/src/kernel_shared/copied/attention/launch.py. Edit that file and run `nox -s sync`.
"""Launches any of the three attention kernels, in its portable form or its Hopper one.

Each holds tiles of some tensors, the *resident* ones, and *streams* two others past them. Its parameters are those
tensors, then the others that it addresses by tiles, and then whatever its package passes by name. A portable kernel
also takes `first_descriptor` and `second_descriptor`, and a Hopper kernel takes `schedule`.
"""

import functools
import pkgutil
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..recorder import ALIGNMENT, Recorder
from ..sizes import ceil_div, padded_width, round_up
from ..strides import suits_tma, used_strides
from .config import (
    RESIDENT_TOKENS,
    Config,
    Pipeline,
    Problem,
    Tiles,
    describe,
    gives_dq,
    has_hopper_kernels,
    make_config,
    part_width,
    pipelined_columns,
)
from .early_start import launch_early
from .schedule import BY_CLAIMS, IN_ROTATION, ONLY_MARKED, Schedule
from .splits import STATISTICS, Partials
from .sum_splits import BLOCK_ROWS, sum_splits_kernel
from .tiles import View
from .work import KernelName, block_sizes

# By the programs on a multiprocessor. Three warpgroups start with this many each, and the loader's gives most away.
FIRST_REGISTERS = {1: 168, 2: 80}
# Half of an H100's L2 cache, which is what one of its two partitions holds.
_WAVE_BYTES = 24 << 20

find_kernel = functools.cache(pkgutil.resolve_name)  # Gluon is imported only if it is used.


def launch_attention(
    recorder: Recorder,
    package: str,
    name: KernelName,
    problem: Problem,
    row: Tiles | Pipeline,
    *,
    resident: Sequence[Tensor],
    streamed: tuple[Tensor, Tensor],
    others: Sequence[Tensor],
    jobs: int,
    schedule: Schedule,
    gated: bool,
    packs_heads: bool = False,
    **arguments: Any,
) -> None:
    """Launch `<name>_kernel` of `<package>.kernels.<name>`, or its twin that ends in `_sm90`.

    Each of the `jobs` is a resident tile, and takes a program or a Hopper job for each of its `splits`, if it has any.
    If the kernel `packs_heads`, a tile of queries holds all the heads of a group.
    """
    keys_resident = name == "backward_dkdv"
    block_resident, block_streamed = block_sizes(row, keys_resident)
    blocks = (block_streamed, block_resident) if keys_resident else (block_resident, block_streamed)
    config = make_config(problem, *blocks, *resident, *streamed, *others)
    optimistic = row.optimistic and name == "forward" and problem.dtype == torch.bfloat16
    optimistic &= not problem.bias  # A row's first tiles say nothing of how its bias goes on.
    splits = arguments.get("splits", 1)
    # Jobs in rotation come out even only if they are sorted by length throughout.
    in_rotation = isinstance(row, Pipeline) and schedule.order == IN_ROTATION.value
    wave = problem.batch * problem.heads // problem.group if in_rotation else _heads_per_wave(*streamed)
    if keys_resident and gives_dq(row):
        wave = ceil_div(wave, 2)  # The float32 sums of dq are as large again.
    # The jobs of the keys' kernel go through a group's heads together, so a group needs no more of the cache than one.
    arguments["wave"] = wave if keys_resident or packs_heads else wave * problem.group
    arguments["enable_fp_fusion"] = name != "forward"  # `softmax.py` says why.

    if isinstance(row, Tiles):
        tma = row.tma and all(map(suits_tma, streamed))
        layouts = [_tma_layout(x, block_streamed, padded_width(x.shape[3])) for x in streamed] if tma else []
        first, second = [TensorDescriptor(x, *y) for x, y in zip(streamed, layouts, strict=True)] if tma else [None] * 2
        launch_early(
            recorder,
            find_kernel(f"{package}.kernels.{name}:{name}_kernel"),
            jobs * splits,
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
    descriptors = [gluon_descriptor(x, RESIDENT_TOKENS // 2) for x in resident]
    descriptors += [gluon_descriptor(x, block_streamed) for x in streamed]
    config = pipelined_config(
        config,
        problem,
        row,
        # The backward pass gives each query minus its log-sum-exp as a bias.
        resident_bias=gated or name == "backward_dq",
        streamed_bias=gated or keys_resident,
        labels=problem.segmented,
        indices=problem.bias or problem.dropout,
        bias_keys_adjacent=problem.bias and arguments["logit_options"].bias.key_stride == 1,
    )
    launches = [(config, schedule)]
    if keys_resident:
        launches = [
            (config._replace(with_dq="q" in each, with_dk="k" in each, with_dv="v" in each), schedule)
            for each in row.gradients.split(",")
        ]
    elif optimistic and splits == 1 and schedule.order == BY_CLAIMS.value and not problem.is_brief:
        launches = [(config._replace(optimistic=True), schedule), (config, schedule._replace(order=ONLY_MARKED.value))]
    for each_config, each_schedule in launches:
        launch_early(
            recorder,
            find_kernel(f"{package}.kernels.{name}_sm90:{name}_kernel_sm90"),
            min(jobs * splits, problem.device.multiprocessors * row.programs),
            *descriptors,
            *map(view, others),
            **arguments,
            schedule=each_schedule,
            CONFIG=each_config,
            num_warps=4,
            maxnreg=FIRST_REGISTERS[row.programs],
        )


def pipelined_config(config: Config, problem: Problem, row: Pipeline, **others: Any) -> Config:
    fields = row._replace(optimistic=False)._asdict()
    del fields["gradients"]
    return config._replace(
        **fields,
        loader_registers=3 * FIRST_REGISTERS[row.programs] - 2 * row.registers,
        key_columns=pipelined_columns(problem.key_size),
        value_columns=pipelined_columns(problem.value_size),
        **others,
    )


def as_schedule(cleared: Tensor | None, any_floats: Tensor) -> Schedule:
    """Jobs are claimed if there is `cleared` memory to count them in. The kernel is the same either way."""
    if cleared is None:
        return Schedule(any_floats.view(torch.int32), IN_ROTATION.value)
    return Schedule(cleared, BY_CLAIMS.value)


def piece_descriptors(sums: Tensor, block_queries: int) -> list[Any]:
    """For `sm90/ordered_dq.py`, from its float32 `[queries, columns]`. The pieces are flat, so any rows will do."""
    descriptor, layout = _gluon_descriptor_type_and_layout(sums.itemsize, 2)
    first, both = 64 * min(sums.shape[1], 64), block_queries * sums.shape[1]
    return [
        descriptor(sums, [sums.numel() // 32, 32], [32, 1], [size // 32, 32], layout) for size in (first, both - first)
    ]


def empty_entries(recorder: Recorder, gradients: Sequence[Tensor], splits: int) -> Tensor:
    """Room for the splits of dq, or of dk and dv."""
    width = sum(padded_width(x.shape[3]) for x in gradients)
    return recorder.empty((gradients[0].shape[:3].numel() * splits, width), torch.float32)


def sum_splits(recorder: Recorder, problem: Problem, entries: Tensor, gradients: Sequence[Tensor], splits: int) -> None:
    rows, config = gradients[0].shape[:3].numel(), make_config(problem, 0, 0)
    grid, results = (ceil_div(rows, BLOCK_ROWS.value), len(gradients)), (*gradients, None)[:2]
    launch_early(
        recorder,
        sum_splits_kernel,
        grid,
        entries,
        *results,
        rows,
        splits,
        config,
        enable_fp_fusion=False,
    )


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


def copies_for_tma(recorder: Recorder, *inputs: Tensor) -> list[Tensor]:
    """q, k, v and any others. Likewise, if only their layouts, or a head size like 100, rule out the Hopper kernels."""
    problem = describe(recorder.device, *inputs, causal=False)
    if problem.is_brief or problem.queries < RESIDENT_TOKENS or not has_hopper_kernels(problem.device, problem.dtype):
        return list(inputs)

    def aligned_copy(tensor: Tensor) -> Tensor:
        *rows, size = tensor.shape
        copy = recorder.empty((*rows, round_up(size, ALIGNMENT // tensor.itemsize)), tensor.dtype)[..., :size]
        recorder.run(Tensor.copy_, copy, tensor)
        return copy

    return [x if suits_tma(x) else aligned_copy(x) for x in inputs]


def _heads_per_wave(first: Tensor, second: Tensor) -> int:
    """How many heads of these two tensors fit in the L2 cache together."""
    batch, tokens, heads, size = first.shape
    return max(1, min(_WAVE_BYTES // (tokens * (size + second.shape[3]) * first.itemsize), batch * heads))


def _tma_layout(tensor: Tensor, block_tokens: int, width: int) -> tuple[list[int], list[int], list[int]]:
    """Shape, strides and block as `[B, H, T, D]`, since Triton drops only a block's leading unit axes for free."""
    batch, tokens, heads, size = tensor.shape
    batch_stride, token_stride, head_stride, _ = (stride or 16 for stride in used_strides(tensor))
    block = [1, 1, block_tokens, width]
    return [batch, heads, tokens, size], [batch_stride, head_stride, token_stride, 1], block


def gluon_descriptor(tensor: Tensor, block_tokens: int, whole_tile: bool = True) -> Any:
    """A tile lies in shared memory in strips of 64 columns, so a copy of some of its rows can fill only one."""
    descriptor, layout = _gluon_descriptor_type_and_layout(tensor.itemsize, 4)
    width = part_width(pipelined_columns(tensor.shape[3])) if whole_tile else 64
    return descriptor(tensor, *_tma_layout(tensor, block_tokens, width), layout)


@functools.cache
def _gluon_descriptor_type_and_layout(itemsize: int, rank: int) -> tuple[Any, Any]:
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    return TensorDescriptor, NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8 * itemsize, rank=rank)
