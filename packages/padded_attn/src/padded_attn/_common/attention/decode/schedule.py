# A copy of shared/src/kernel_shared/copied/attention/decode/schedule.py. Edit that file and run `nox -s sync`.
"""Cuts a step into jobs of about equal size, from lengths that only the GPU knows.

A launch serves the requests whose number of queries lies in a range. It takes the query heads in *bundles* of
`members`, which share a key head. A request's *rows* are its queries, each with all the heads of one bundle.
A job is a tile of rows and one split of its keys.

Each block of requests has, for each bundle, a slot for every tile and `spare_slots` more, which it assigns in
proportion to the work. Every program works that out for itself, which is quicker than another launch. The arithmetic is
in integers, so that they all agree.
"""

from typing import NamedTuple

import triton
import triton.language as tl

BLOCK_REQUESTS = tl.constexpr(128)


class Requests(NamedTuple):
    """The tensors are contiguous. A kernel takes these one by one, since Triton specialises on the ints in a tuple."""

    cache_seqlens: tl.tensor
    seq_start: tl.tensor | None
    cu_seqlens_q: tl.tensor | None
    window: tl.tensor | None
    batch: tl.tensor
    queries: tl.tensor
    """Of each request, or of them all if they are packed."""
    capacity: tl.tensor
    start_heads: tl.tensor
    """The columns of `seq_start`."""
    heads: tl.tensor
    group: tl.tensor
    members: tl.constexpr
    fewest_queries: tl.tensor
    most_queries: tl.tensor
    spare_slots: tl.tensor
    shortest_split: tl.tensor
    bundle_entries: tl.tensor
    """The room for partial results that a block has for each bundle."""


UNSPECIALIZED = [name for name in Requests._fields if name != "members"]


class Request(NamedTuple):
    """One, or a vector of them."""

    number: tl.tensor
    batch: tl.tensor
    first_query: tl.tensor
    """These two say where in q it begins."""
    queries: tl.tensor
    """Zero unless this launch serves it."""
    start: tl.tensor
    stop: tl.tensor
    """Of the keys that some query sees."""


class Shares(NamedTuple):
    """Vectors over a block of requests."""

    numbers: tl.tensor
    rows: tl.tensor
    tiles: tl.tensor
    splits: tl.tensor
    first_entry: tl.tensor
    """A request that is split has `splits` entries for each row in turn."""


class Job(NamedTuple):
    request: Request
    first_row: tl.tensor
    split: tl.tensor
    splits: tl.tensor
    first_entry: tl.tensor
    """Of the request."""


class Keys(NamedTuple):
    """A job walks backwards from `stop`, in `tiles` tiles. Keys before `oldest` are hidden from all its rows."""

    oldest: tl.tensor
    stop: tl.tensor
    tiles: tl.tensor


@triton.jit
def load_clamped(pointers: tl.tensor, exists: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(pointers, exists, 0), 0), limit).to(tl.int32)


@triton.jit
def load_request(requests: Requests, number: tl.tensor, bundle: tl.tensor) -> Request:
    exists, zero = number < requests.batch, number * 0
    stop, start = load_clamped(requests.cache_seqlens + number, exists, requests.capacity), zero
    if requests.cu_seqlens_q is None:
        batch, first_query, queries = number, zero, zero + requests.queries
    else:
        batch, first_query = zero, load_clamped(requests.cu_seqlens_q + number, exists, requests.queries)
        queries = load_clamped(requests.cu_seqlens_q + number + 1, exists, requests.queries) - first_query
    queries = tl.where(exists & (queries >= requests.fewest_queries) & (queries <= requests.most_queries), queries, 0)
    if requests.seq_start is not None:
        column = tl.minimum(bundle * requests.members // requests.group, requests.start_heads - 1)
        start = load_clamped(requests.seq_start + number * requests.start_heads + column, exists, stop)
    if requests.window is not None:
        start = tl.maximum(start, tl.maximum(stop - queries, 0) + 1 - requests.window)
    return Request(number, batch, first_query, queries, tl.minimum(start, stop), stop)


@triton.jit
def share_out(requests: Requests, block: tl.tensor, bundle: tl.tensor, lanes: tl.tensor, ROWS: tl.constexpr) -> Shares:
    """`lanes` counts up to BLOCK_REQUESTS, or at least to the size of the batch."""
    each = load_request(requests, block * BLOCK_REQUESTS + lanes, bundle)
    rows, lengths = each.queries * requests.members, each.stop - each.start
    if requests.window is not None:
        lengths = tl.minimum(lengths, requests.window)
    tiles = tl.cdiv(rows, ROWS)
    work, spare = tl.sum(tiles.to(tl.int64) * lengths, 0), requests.spare_slots.to(tl.int64)
    # Rounded down, since a few jobs too many would be a further wave.
    shares = (lengths * spare).to(tl.uint64) // tl.maximum(work, spare * requests.shortest_split).to(tl.uint64)
    splits = tl.where(tiles > 0, tl.maximum(shares.to(tl.int32), 1), 1)
    entries = tl.where(splits > 1, rows * splits, 0)
    first_entry = (block * (requests.heads // requests.members) + bundle) * requests.bundle_entries
    return Shares(each.number, rows, tiles, splits, first_entry + tl.cumsum(entries, 0) - entries)


@triton.jit
def pick(shares: Shares, counts: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """If each request has `counts` items, the one that has item `index`: its number, splits and first entry, and which
    of its items that is. Beyond the last item, the splits are 0.
    """
    own = index + counts - tl.cumsum(counts, 0)
    chosen = (own >= 0) & (own < counts)
    return (
        tl.sum(tl.where(chosen, shares.numbers, 0), 0),
        tl.sum(tl.where(chosen, shares.splits, 0), 0),
        tl.sum(tl.where(chosen, shares.first_entry, 0), 0),
        tl.sum(tl.where(chosen, own, 0), 0),
    )


@triton.jit
def find_job(requests: Requests, shares: Shares, bundle: tl.tensor, slot: tl.tensor, ROWS: tl.constexpr) -> Job:
    """A slot that nothing was assigned to has no `splits`."""
    number, splits, first_entry, own = pick(shares, shares.tiles * shares.splits, slot)
    request = load_request(requests, number, bundle)
    tiles = tl.maximum(tl.cdiv(request.queries * requests.members, ROWS), 1)
    # Neighbouring jobs read the same keys, and the longest come first.
    return Job(request, (tiles - 1 - own % tiles) * ROWS, own // tiles, splits, first_entry)


@triton.jit
def position_of(request: Request, query: tl.tensor) -> tl.tensor:
    """Among the keys. The last query stands at the last key."""
    return request.stop - request.queries + query


@triton.jit
def find_keys(requests: Requests, job: Job, ALIGNMENT: tl.constexpr, CONFIG: tl.constexpr) -> Keys:
    """The tiles' edges are multiples of ALIGNMENT."""
    request, oldest = job.request, job.request.start
    last_query = tl.minimum((job.first_row + CONFIG.block_queries - 1) // requests.members, request.queries - 1)
    stop = tl.maximum(position_of(request, last_query) + 1, 0)
    if requests.window is not None:
        first = tl.maximum(position_of(request, job.first_row // requests.members), 0)
        oldest = tl.maximum(oldest, first + 1 - requests.window)
    top = tl.cdiv(stop, ALIGNMENT) * ALIGNMENT
    tiles = tl.where(stop > oldest, tl.cdiv(top - oldest, CONFIG.block_keys), 0)
    each, longer = tiles // job.splits, tiles % job.splits
    newer = job.split * each + tl.minimum(job.split, longer)
    return Keys(oldest, top - newer * CONFIG.block_keys, each + (job.split < longer).to(tl.int32))


@triton.jit
def result_rows(requests: Requests, request: Request, queries: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """Their numbers in the contiguous results."""
    return (request.batch.to(tl.int64) * requests.queries + request.first_query + queries) * requests.heads + heads
