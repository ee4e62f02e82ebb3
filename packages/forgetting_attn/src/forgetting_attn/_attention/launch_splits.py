"""How many splits a kernel gets, and the launches that join them."""

from torch import Tensor

from .._common.attention.config import Pipeline, Problem, Tiles
from .._common.attention.early_start import launch_early
from .._common.attention.splits import Partials
from .._common.attention.work import KernelName, block_sizes, combine_tile, count_splits
from .._common.recorder import Recorder
from .._common.sizes import ceil_div, padded_width
from .kernels.blocks import Sizes
from .kernels.combine import combine_outputs_kernel, correct_deltas_kernel
from .workspace import BLOCK, count_sequences


def choose_splits(name: KernelName, problem: Problem, row: Tiles | Pipeline, sizes: Sizes) -> int:
    """The shared rule, given the tiles that hold tokens and the length that a job can be expected to stream."""
    keys_resident = name == "backward_dkdv"
    tokens, heads = (
        (problem.keys, problem.heads // problem.group) if keys_resident else (problem.queries, problem.heads)
    )
    jobs = problem.batch * heads * ceil_div(tokens, block_sizes(row, keys_resident)[0])
    reach = min(ceil_div(problem.keys, count_sequences(problem.keys, sizes.slots)), sizes.window + BLOCK)
    splits = count_splits(name, problem._replace(queries=min(problem.queries, reach), keys=reach), row, jobs)
    # The gates' gradient needs a key's whole column sum, so a head's queries stay together.
    return min(splits, problem.group) if keys_resident else splits


def count_query_slots(sizes: Sizes) -> int:
    """Over all heads, the slots from the first query's on."""
    return sizes.batch_heads * (sizes.slots - sizes.first_query // BLOCK)


def combine_outputs(
    recorder: Recorder, partials: Partials, out: Tensor, sums: Tensor, plan: Tensor, sizes: Sizes, splits: int
) -> None:
    (block_splits, warps), size = combine_tile(splits), out.shape[3]
    launch_early(
        recorder,
        combine_outputs_kernel,
        count_query_slots(sizes) * BLOCK,
        *(partials, out, sums, plan, sizes.heads, sizes.slots, sizes.first_query, out.shape[1], splits),
        *(size, padded_width(size), block_splits),
        num_warps=warps,
        enable_fp_fusion=True,
    )


def correct_deltas(
    recorder: Recorder, row_sums: Tensor, row_data: Tensor, plan: Tensor, sizes: Sizes, splits: int
) -> None:
    arguments = (row_sums, row_data, plan, sizes.slots, sizes.first_query, splits)
    launch_early(recorder, correct_deltas_kernel, count_query_slots(sizes), *arguments, enable_fp_fusion=False)
