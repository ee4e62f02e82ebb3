"""`grad_kv.py` for Hopper, in the design of `queues_sm90.py`. Keys lie on the tiles' rows.

The weights are P and dS. Only the scorer reads the keys, so one buffer is enough: it is filled again while the two
*scatterers* wait for their atomics.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..._common.attention.logits import LOG2_E
from ..._common.layouts import memory_layout, result_layout
from ..._common.rings import SWIZZLED, Ring, buffer, make_ring, publish, release, wait_free, wait_full
from .key_sums import KeySums, add_to_keys
from .loader_sm90 import load_jobs
from .operands import UNSPECIALIZED, Table, View, in_pool, load_indices, load_rows_data
from .products_sm90 import start_products, zeros
from .queues_sm90 import (
    HALF,
    HEADS,
    Tokens,
    Work,
    find_job,
    make_heads,
    make_keys,
    resident_parts,
)

_COLUMNS = gl.constexpr(64)
_SCATTERER_REGISTERS = gl.constexpr(128)


@gluon.jit
def _score(
    residents: gl.tuple,
    keys: Tokens,
    weights: Ring,
    work: Work,
    lse: gl.tensor,
    deltas: gl.tensor,
    scale: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    job_count, count = gl.to_tensor(0), gl.to_tensor(0)
    for number in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        job = find_job(work, number, CONFIG)
        heads = job.first_head + gl.arange(0, HEADS, gl.SliceLayout(0, result_layout(HEADS)))
        shift, delta = load_rows_data(lse, deltas, job.query, heads, CONFIG)
        for index in gl.static_range(2):
            wait_full(residents[index].ring, job_count)
        for _ in range(job.tiles):
            wait_full(keys.ring, count)
            parts = resident_parts(keys, count)
            pending_scores = start_products(parts, resident_parts(residents[0], count))
            pending_grads = start_products(parts, resident_parts(residents[1], count))
            scores, grad_weights = warpgroup_mma_wait(0, deps=[pending_scores, pending_grads])
            release(keys.ring, count, ONLY_ASYNC=True)
            exact_weights = gl.exp2((scores * scale - shift[None, :]) * LOG2_E)
            wait_free(weights, count)
            buffer(weights, count, 0).store(exact_weights.to(weights.buffers.dtype))
            buffer(weights, count, 1).store(
                (exact_weights * (grad_weights - delta[None, :]) * scale).to(weights.buffers.dtype)
            )
            publish(weights, count, ONLY_ASYNC=True)
            count += 1
        for index in gl.static_range(2):
            release(residents[index].ring, job_count, ONLY_ASYNC=True)
        job_count += 1


@gluon.jit
def _scatter(
    residents: gl.tuple, weights: Ring, work: Work, sums: KeySums, GROUP: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    STEP: gl.constexpr = CONFIG.block_keys
    SIZE: gl.constexpr = CONFIG.value_size + CONFIG.rest_size
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, result_layout(_COLUMNS), 2)
    FOUR_WIDE: gl.constexpr = memory_layout(_COLUMNS)  # Each thread adds four features at once.
    features = gl.arange(0, _COLUMNS, gl.SliceLayout(0, FOUR_WIDE))
    job_count, count = gl.to_tensor(0), gl.to_tensor(0)
    for number in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        job = find_job(work, number, CONFIG)
        for index in gl.static_range(2):
            wait_full(residents[index].ring, job_count)
        for tile in range(job.tiles):
            slots = load_indices(
                work.indices, job.query, tile * STEP + gl.arange(0, STEP, gl.SliceLayout(1, FOUR_WIDE)), work.picks
            )
            wait_full(weights, count)
            own_weights, grad_scores = buffer(weights, count, 0).load(OPERAND), buffer(weights, count, 1).load(OPERAND)
            release(weights, count, ONLY_ASYNC=True)
            live, queries = in_pool(slots, work.pool_rows), resident_parts(residents[0], count)
            grads = resident_parts(residents[1], count)[GROUP]
            for first in gl.static_range(0, HALF, _COLUMNS):
                pending = warpgroup_mma(
                    own_weights, grads.slice(first, _COLUMNS, 1), zeros(_COLUMNS), use_acc=False, is_async=True
                )
                pending = warpgroup_mma(grad_scores, queries[GROUP].slice(first, _COLUMNS, 1), pending, is_async=True)
                terms = gl.convert_layout(warpgroup_mma_wait(0, deps=[pending]), FOUR_WIDE)
                add_to_keys(sums, slots, live, terms, features + (GROUP * HALF + first), SIZE, SIZE)
            if CONFIG.rest_size > 0 and tile % 2 == GROUP:
                rest = warpgroup_mma(grad_scores, queries[2], zeros(_COLUMNS), use_acc=False)
                add_to_keys(sums, slots, live, gl.convert_layout(rest, FOUR_WIDE), features + 2 * HALF, SIZE, SIZE)
            count += 1
        for index in gl.static_range(2):
            release(residents[index].ring, job_count, ONLY_ASYNC=True)
        job_count += 1


@gluon.jit(do_not_specialize=[*UNSPECIALIZED, "jobs"])
def grad_kv_kernel_sm90(
    q: View,
    pool: View,
    indices: Table,
    grad_out: View,
    lse: gl.tensor,
    deltas: gl.tensor,
    pool_rows: gl.tensor,
    picks: gl.tensor,
    scale: gl.tensor,
    jobs: gl.tensor,
    CONFIG: gl.constexpr,
    sums: KeySums,
) -> None:
    gl.static_assert(CONFIG.block_keys == HEADS and CONFIG.stages == 1, "there is room for one tile of 64 keys")
    work, keys = Work(indices, pool_rows, picks, gl.to_tensor(1), jobs), make_keys(q, pool, 1, CONFIG)
    residents = make_heads(q, CONFIG.rest_size, 3), make_heads(grad_out, 0, 3)
    weights = make_ring(gl.allocate_shared_memory(q.pointer.dtype.element_ty, [2, HEADS, HEADS], SWIZZLED), 1, 2, 2)
    gl.warp_specialize(
        [
            (load_jobs, (residents, keys, work, (q, grad_out), pool, CONFIG)),
            (_score, (residents, keys, weights, work, lse, deltas, scale, CONFIG)),
            (_scatter, (residents, weights, work, sums, 0, CONFIG)),
            (_scatter, (residents, weights, work, sums, 1, CONFIG)),
        ],
        [4, 4, 4],
        [CONFIG.scorer_registers, _SCATTERER_REGISTERS, _SCATTERER_REGISTERS],
    )
