"""The matmuls that the Hopper kernels share, and the two *adders* that sum weighted keys.

The scorer sends the adders each tile's weights with a factor for what they have so far, and a last factor that ends the
job. It has waited for those keys and is done with them, so the adders release them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..._common.layouts import result_layout
from ..._common.rings import Ring, buffer, publish, release, wait_free, wait_full
from .queues_sm90 import HALF, HEADS, Weights, Work, factors_of, find_job

ADDER_REGISTERS = gl.constexpr(160)
# ptxas refuses a wider matmul in a kernel whose threads start with 128 registers.
_QUARTER = gl.constexpr(128)


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([HEADS, COLUMNS], gl.float32, result_layout(COLUMNS))


@gluon.jit
def start_products(left: gl.tuple, right: gl.tuple) -> gl.tensor:
    """Each row of `left` times each row of `right`, over the parts that both have."""
    pending = zeros(right[0].shape[0])
    for part in gl.static_range(min(len(left), len(right))):
        pending = warpgroup_mma(left[part], right[part].permute((1, 0)), pending, use_acc=part > 0, is_async=True)
    return pending


@gluon.jit
def put_weights(weights: Weights, sent: gl.tensor, tile: gl.tensor, factors: gl.tensor) -> None:
    """Publish them afterwards."""
    wait_free(weights.ring, sent)
    buffer(weights.ring, sent).store(tile.to(weights.ring.buffers.dtype))
    factors_of(weights, sent).store(factors)


@gluon.jit
def end_job(weights: Weights, sent: gl.tensor, factors: gl.tensor) -> None:
    wait_free(weights.ring, sent)
    factors_of(weights, sent).store(factors)
    publish(weights.ring, sent, ONLY_ASYNC=True)


@gluon.jit
def _rescaled(totals: gl.tuple, weights: Weights, sent: gl.tensor) -> gl.tuple:
    wait_full(weights.ring, sent)
    factors = factors_of(weights, sent).load(gl.SliceLayout(1, totals[0].type.layout))
    return totals[0] * factors[:, None], totals[1] * factors[:, None]


@gluon.jit
def add_keys(
    keys: Ring,
    weights: Weights,
    work: Work,
    result: gl.tensor,
    partials: gl.tensor | None,
    SIZE: gl.constexpr,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """`result` has SIZE features. A job that is split goes to `partials`."""
    LAYOUT: gl.constexpr = result_layout(_QUARTER)
    count, sent = gl.to_tensor(0), gl.to_tensor(0)
    for number in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        totals = zeros(_QUARTER), zeros(_QUARTER)
        for _ in range(find_job(work, number, CONFIG).tiles):
            totals = _rescaled(totals, weights, sent)
            left, values = buffer(weights.ring, sent), buffer(keys, count, GROUP)
            lower = warpgroup_mma(left, values.slice(0, _QUARTER, 1), totals[0], is_async=True)
            upper = warpgroup_mma(left, values.slice(_QUARTER, _QUARTER, 1), totals[1], is_async=True)
            totals = warpgroup_mma_wait(0, deps=[lower, upper])
            release(keys, count, ONLY_ASYNC=True)
            release(weights.ring, sent, ONLY_ASYNC=True)
            count += 1
            sent += 1
        totals = _rescaled(totals, weights, sent)
        release(weights.ring, sent, ONLY_ASYNC=True)
        sent += 1

        job = find_job(work, number, CONFIG)
        heads = job.first_head + gl.arange(0, HEADS, gl.SliceLayout(1, LAYOUT))[:, None]
        starts = ((job.query * CONFIG.heads + heads) * work.splits + job.split) * SIZE + GROUP * HALF
        for part in gl.static_range(2):
            features = gl.arange(0, _QUARTER, gl.SliceLayout(0, LAYOUT))[None, :] + part * _QUARTER
            if partials is not None and work.splits > 1:
                gl.store(partials + starts + features, totals[part], heads < CONFIG.heads)
            else:
                gl.store(result + starts + features, totals[part].to(result.dtype.element_ty), heads < CONFIG.heads)
