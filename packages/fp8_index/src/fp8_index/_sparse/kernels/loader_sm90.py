"""The warpgroup that gathers the Hopper kernels' queries and keys. A key that is skipped arrives as zeros."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.copies import async_gather
from ..._common.rings import publish, publish_copies, wait_free
from .operands import (
    GROUP_SIZE,
    ROTARY_OFFSET,
    SCALES_OFFSET,
    View,
    in_pool,
    load_indices,
    locate_heads,
    locate_keys,
    widen_e4m3,
)
from .queues_sm90 import HALF, Job, Tokens, Work, find_job, parts_of

# Eight threads share a row, so each needs few addresses, and they write one line of the swizzle.
_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def _rows(COUNT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT, gl.SliceLayout(1, _LAYOUT))


@gluon.jit
def _features(rows: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr) -> gl.tensor:
    return rows[:, None] + (gl.arange(0, COUNT, gl.SliceLayout(0, _LAYOUT)) + FIRST)[None, :]


@gluon.jit
def _copy(tokens: Tokens, count: gl.tensor, rows: gl.tensor, live: gl.tensor) -> None:
    wait_free(tokens.ring, count)
    parts = parts_of(tokens, count)
    for part in gl.static_range(len(parts)):
        pointers = _features(rows, part * HALF, parts[part].shape[1])
        async_gather(parts[part], pointers, live[:, None])
    publish_copies(tokens.ring, count)


@gluon.jit
def _widen(keys: Tokens, count: gl.tensor, rows: gl.tensor, live: gl.tensor, CONFIG: gl.constexpr) -> None:
    """`_copy`, for an FP8 cache. All its loads start before the first is awaited."""
    GROUPS: gl.constexpr = 2 * HALF // GROUP_SIZE
    own_scales = (rows + SCALES_OFFSET).to(gl.pointer_type(gl.float32), bitcast=True)
    codes: gl.tuple = ()
    scales: gl.tuple = ()
    for group in gl.static_range(GROUPS):
        codes += (gl.load(_features(rows, group * GROUP_SIZE, GROUP_SIZE), live[:, None], 0),)
        scales += (gl.load(own_scales + group, live, 0.0),)
    own_rotary = (rows + ROTARY_OFFSET).to(gl.pointer_type(gl.bfloat16), bitcast=True)
    rotary = gl.load(_features(own_rotary, 0, CONFIG.rest_width), live[:, None], 0.0)
    wait_free(keys.ring, count)
    parts = parts_of(keys, count)
    for group in gl.static_range(GROUPS):
        target = parts[group * GROUP_SIZE // HALF].slice(group * GROUP_SIZE % HALF, GROUP_SIZE, 1)
        target.store((widen_e4m3(codes[group], CONFIG) * scales[group][:, None]).to(target.dtype))
    parts[2].store(rotary.to(parts[2].dtype))
    publish(keys.ring, count)


@gluon.jit
def _load_slots(work: Work, job: Job, tile: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    """Beyond the job's last tile they are -1."""
    STEP: gl.constexpr = CONFIG.block_keys
    stop = gl.minimum((job.first_tile + job.tiles) * STEP, work.picks)
    return load_indices(work.indices, job.query, (job.first_tile + tile) * STEP + _rows(STEP), stop)


@gluon.jit
def load_jobs(residents: gl.tuple, keys: Tokens, work: Work, views: gl.tuple, pool: View, CONFIG: gl.constexpr) -> None:
    """A job's heads of each of the `views` go to one of the `residents`."""
    job_count, count = gl.to_tensor(0), gl.to_tensor(0)
    for number in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        job = find_job(work, number, CONFIG)
        next_slots = _load_slots(work, job, 0, CONFIG)
        heads = job.first_head + _rows(CONFIG.block_heads)
        for index in gl.static_range(len(views)):
            _copy(residents[index], job_count, locate_heads(views[index], job.query, heads), heads < CONFIG.heads)
        job_count += 1
        for tile in range(job.tiles):
            slots, next_slots = next_slots, _load_slots(work, job, tile + 1, CONFIG)
            rows, live = locate_keys(pool, slots, CONFIG.page_size), in_pool(slots, work.pool_rows)
            if pool.pointer.dtype.element_ty == gl.uint8:
                _widen(keys, count, rows, live, CONFIG)
            else:
                _copy(keys, count, rows, live)
            count += 1
