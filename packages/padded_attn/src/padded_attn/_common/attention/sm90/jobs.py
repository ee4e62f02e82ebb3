# A copy of shared/src/kernel_shared/copied/attention/sm90/jobs.py. Edit that file and run `nox -s sync`.
"""What the loader hands to the math warpgroups beside the tiles: a job, and a few fields of data for each token.

All logarithms are to base 2. A job's first tiles, at least one, are *masked*, and the rest are *whole*. With q.k
scaled, a logit is

    q.k + resident BIAS + streamed BIAS

where the `Config` says which of the two sides has a BIAS. In the backward pass a query's includes minus its
log-sum-exp. If both sides have one, a masked tile splits them, so that large parts cancel before they meet small ones:

    q.k + (resident COARSE + streamed COARSE) + (resident FINE + streamed BIAS)

In a masked tile a query sees a key if `0 <= query POSITION - key POSITION < window`, where `None` is no limit. If
tokens have a LABEL, the two must also be equal.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...rings import UNSWIZZLED, Ring, buffer, make_ring, publish, stage, wait_free, wait_full
from ..config import RESIDENT_TOKENS

RESIDENT = gl.constexpr(RESIDENT_TOKENS)
GROUP_ROWS = gl.constexpr(RESIDENT_TOKENS // 2)

FIELDS = gl.constexpr(5)
POSITION = gl.constexpr(0)
BIAS = gl.constexpr(1)
COARSE = gl.constexpr(2)
DELTA = gl.constexpr(3)  # Of a streamed query. For a resident token, where its DELTA or its column sum starts.
FINE = gl.constexpr(4)
# Only gates need COARSE and FINE, and only calls without gates need these.
LABEL = COARSE
START = FINE  # Of a streamed token: the index of its tile's first.

# The POSITION of a token that takes no part. Its data may be anything, and its results are zero.
HIDDEN_QUERY = gl.constexpr(-1)
HIDDEN_KEY = gl.constexpr(2**31 - 1)
# Likewise for a streamed token beyond the end of its tensor, which arrives as zeros and so need not be zeroed.
ABSENT_QUERY = gl.constexpr(-2)
ABSENT_KEY = gl.constexpr(2**31 - 2)

_JOB_WORDS = gl.constexpr(16)


class Job(NamedTuple):
    tiles: gl.tensor
    """Negative when no job is left."""
    masked_tiles: gl.tensor
    loaded: gl.tensor
    """Zero unless the resident tiles are sent."""
    batch: gl.tensor
    head: gl.tensor
    """The query head."""
    token: gl.tensor
    """Of the first resident row, in its tensor."""
    first_row: gl.tensor
    stop_row: gl.tensor
    """Only the rows between these two are stored."""
    place: gl.tensor
    """The number of the resident tile, as the loader counts them. With `trailing_masks`, how many there are."""
    work: gl.tensor
    """The number that the job was claimed by."""
    members: gl.tensor
    """If keys are resident, how many jobs in a row hold these tiles: one for each query head."""
    split: gl.tensor
    splits: gl.tensor
    first_entry: gl.tensor
    entry_stride: gl.tensor
    """The fields of a `splits.Split`."""


_JOB_FIELDS = gl.constexpr(len(Job._fields))


class Channel(NamedTuple):
    """A ring whose items come with data for each token."""

    ring: Ring
    token_data: gl.shared_memory_descriptor


@gluon.jit
def with_token_data(ring: Ring, TOKENS: gl.constexpr) -> Channel:
    return Channel(ring, gl.allocate_shared_memory(gl.float32, [ring.full.shape[0] * FIELDS, TOKENS], UNSWIZZLED))


@gluon.jit
def token_data(channel: Channel, count: gl.tensor, FIELD: gl.constexpr) -> gl.shared_memory_descriptor:
    return channel.token_data.index(stage(channel.ring, count) * FIELDS + FIELD)


@gluon.jit
def loader_range(SIZE: gl.constexpr) -> gl.tensor:
    gl.static_assert(SIZE % 32 == 0, "the loader is one warp")
    return gl.arange(0, SIZE, gl.BlockedLayout([SIZE // 32], [32], [1], [0]))


@gluon.jit
def put_token_data(channel: Channel, count: gl.tensor, FIELD: gl.constexpr, values: gl.tensor) -> None:
    token_data(channel, count, FIELD).store(values.to(gl.float32, bitcast=True))


@gluon.jit
def job_channel(STAGES: gl.constexpr) -> Channel:
    words = gl.allocate_shared_memory(gl.int32, [STAGES, _JOB_WORDS], UNSWIZZLED)
    return with_token_data(make_ring(words, 1, 2), RESIDENT)


@gluon.jit
def post_words(ring: Ring, count: gl.tensor, fields: gl.tuple) -> None:
    """Hand over a few integers, in a stage that is free."""
    gl.static_assert(len(fields) <= ring.buffers.shape[1], "the words must fit their stage")
    index = gl.arange(0, ring.buffers.shape[1], gl.BlockedLayout([1], [32], [1], [0]))
    words = gl.zeros_like(index)
    for word in gl.static_range(len(fields)):
        words = gl.where(index == word, gl.to_tensor(fields[word]).to(gl.int32), words)
    buffer(ring, count).store(words)
    publish(ring, count)


@gluon.jit
def read_words(ring: Ring, count: gl.tensor, FIELDS: gl.constexpr, WARPS: gl.constexpr) -> gl.tuple:
    wait_full(ring, count)
    # Every thread holds every word, so picking one out costs nothing.
    LAYOUT: gl.constexpr = gl.BlockedLayout([ring.buffers.shape[1]], [32], [WARPS], [0])
    words, index = buffer(ring, count).load(LAYOUT), gl.arange(0, ring.buffers.shape[1], LAYOUT)
    fields: gl.tuple = ()
    for field in gl.static_range(FIELDS):
        fields += (gl.sum(gl.where(index == field, words, 0), 0),)
    return fields


@gluon.jit
def post_job(jobs: Channel, count: gl.tensor, job: Job) -> None:
    """Call `wait_free` and put the resident tokens' data first."""
    post_words(jobs.ring, count, job)


@gluon.jit
def post_stop(jobs: Channel, count: gl.tensor) -> None:
    wait_free(jobs.ring, count)
    post_words(jobs.ring, count, (-1,))


@gluon.jit
def read_job(jobs: Channel, count: gl.tensor) -> Job:
    """The job stays until it is released, and reading it again saves holding it in registers."""
    return Job(*read_words(jobs.ring, count, _JOB_FIELDS, 4))
