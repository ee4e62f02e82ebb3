"""dq from the keys' kernel, which saves computing the weights twice: five matmuls instead of seven.

Each step leaves dS in shared memory. The next multiplies it by the keys, each warpgroup taking one *piece* of 64
queries and up to 64 features, and the TMA unit adds the pieces to a float32 sum in global memory. So that the bits
repeat, the jobs add to a tile of queries in a fixed order, and a counter for each tile says whose *turn* it is. A job
must have been claimed after those whose turns come before its own.

Waiting for a turn, adding, and passing the turn on each take a trip to the L2 cache, so each has a warp of its own.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ...copies import async_add, async_store, await_reads, fence_global_writes
from ...rings import SWIZZLED, UNSWIZZLED, Ring, buffer, make_ring, publish, release, wait_free, wait_full
from .jobs import GROUP_ROWS, HIDDEN_KEY, post_words, read_words
from .products import Resident, tile_part, unhoisted
from .warpgroup import Tile, own_positions, zero_rows, zeros

_TURN_STAGES = gl.constexpr(8)
_PIECE_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=32))


class Turn(NamedTuple):
    tile: gl.tensor
    """The number of the queries' counter, or -1 when no turn is left."""
    earlier: gl.tensor
    """How many jobs add to that tile first."""


class OrderedDq(NamedTuple):
    counters: gl.tensor
    grad_logits: Ring
    """Keys lie on the rows, and each warpgroup writes one part."""
    requests: Ring
    """A `Turn` for each step, from the loader. Its stage is free once the turn has been passed on."""
    grants: Ring
    """The same words. A stage is full when its turn has come, and free when both pieces have been added."""
    pieces: Ring
    """Of one stage. Its buffer holds the first piece."""
    second_piece: gl.shared_memory_descriptor


@gluon.jit
def make_ordered_dq(sums: gl.tuple, counters: gl.tensor, DTYPE: gl.constexpr, CONFIG: gl.constexpr) -> OrderedDq:
    """`sums` has a descriptor for each piece. Both describe one array, in which piece follows piece."""
    gl.static_assert(
        CONFIG.block_streamed == (128 if CONFIG.key_columns <= 64 else 64) and CONFIG.key_columns <= 128,
        "a step must have one piece for each warpgroup",
    )
    gl.static_assert(not CONFIG.in_registers, "the keys are a right operand too")
    grad_logits = gl.allocate_shared_memory(DTYPE, [2 * 2, GROUP_ROWS, CONFIG.block_streamed], SWIZZLED)
    words = gl.allocate_shared_memory(gl.int32, [_TURN_STAGES, 2], UNSWIZZLED)
    first = gl.allocate_shared_memory(gl.float32, [1, sums[0].block_shape[0], sums[0].block_shape[1]], _PIECE_LAYOUT)
    second = gl.allocate_shared_memory(gl.float32, [sums[1].block_shape[0], sums[1].block_shape[1]], _PIECE_LAYOUT)
    requests, grants = make_ring(words, 1, 1), make_ring(words, 1, 1)
    return OrderedDq(counters, make_ring(grad_logits, 2, 2, 2), requests, grants, make_ring(first, 2, 1), second)


@gluon.jit
def request_turn(dq: OrderedDq, count: gl.tensor, turn: Turn) -> None:
    wait_free(dq.requests, count)
    post_words(dq.requests, count, turn)


@gluon.jit
def await_turns(dq: OrderedDq) -> None:
    count = gl.to_tensor(0)
    turn = Turn(*read_words(dq.requests, count, 2, 1))
    while turn.tile >= 0:
        while gl.atomic_add(dq.counters + turn.tile, 0, sem="acquire") != turn.earlier:
            pass
        publish(dq.grants, count, ONLY_ASYNC=True)
        count += 1
        turn = Turn(*read_words(dq.requests, count, 2, 1))


@gluon.jit
def add_pieces(dq: OrderedDq, sums: gl.tuple) -> None:
    count = gl.to_tensor(0)
    turn = Turn(*read_words(dq.requests, count, 2, 1))
    while turn.tile >= 0:
        wait_full(dq.grants, count)
        fence_global_writes()
        wait_full(dq.pieces, count)
        pieces = (buffer(dq.pieces, count), dq.second_piece)
        for index in gl.static_range(2):
            row = turn.tile * (pieces[0].shape[0] + pieces[1].shape[0]) + index * pieces[0].shape[0]
            if turn.earlier == 0:
                async_store(sums[index], [row, 0], pieces[index])
            else:
                async_add(sums[index], [row, 0], pieces[index])
        await_reads()
        release(dq.pieces, count, ONLY_ASYNC=True)
        fence_global_writes()
        release(dq.grants, count, ONLY_ASYNC=True)
        count += 1
        turn = Turn(*read_words(dq.requests, count, 2, 1))


@gluon.jit
def pass_turns_on(dq: OrderedDq) -> None:
    count = gl.to_tensor(0)
    turn = Turn(*read_words(dq.requests, count, 2, 1))
    while turn.tile >= 0:
        wait_free(dq.grants, count + _TURN_STAGES)
        # The release covers the other warp's additions too, since this one has waited for them.
        gl.atomic_add(dq.counters + turn.tile, 1, sem="release")
        release(dq.requests, count, ONLY_ASYNC=True)
        count += 1
        turn = Turn(*read_words(dq.requests, count, 2, 1))


@gluon.jit
def share_grad_logits(
    dq: OrderedDq, count: gl.tensor, grad_logits: gl.tensor, tile: Tile, all_real: gl.tensor, GROUP: gl.constexpr
) -> None:
    """A hidden key's row may hold anything, even in a whole tile."""
    wait_free(dq.grad_logits, count)
    buffer(dq.grad_logits, count, GROUP).store(grad_logits)
    if not all_real:
        zero_rows(buffer(dq.grad_logits, count, GROUP), own_positions(tile.jobs, tile.job_count, GROUP), HIDDEN_KEY)
    publish(dq.grad_logits, count)


@gluon.jit
def start_piece(
    dq: OrderedDq, count: gl.tensor, keys: Resident, GROUP: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tensor:
    BY_ROWS: gl.constexpr = CONFIG.block_streamed == 128
    COLUMNS: gl.constexpr = CONFIG.key_columns if BY_ROWS else (CONFIG.key_columns - 64 if GROUP == 1 else 64)
    wait_full(dq.grad_logits, count)
    pending = zeros(COLUMNS)
    for half in gl.static_range(2):
        left, key_count = buffer(dq.grad_logits, count, half), unhoisted(keys.count - GROUP + half, count)
        if BY_ROWS:
            left, right = left.slice(GROUP * 64, 64, 1), tile_part(keys.ring, key_count, 0, COLUMNS)
        elif CONFIG.key_columns == 128:
            right = buffer(keys.ring, key_count).slice(GROUP * 64, 64, 1)
        else:
            right = tile_part(keys.ring, key_count, GROUP, COLUMNS)
        pending = warpgroup_mma(left.permute((1, 0)), right, pending, use_acc=half > 0, is_async=True)
    return pending


@gluon.jit
def hand_over_piece(dq: OrderedDq, count: gl.tensor, piece: gl.tensor, GROUP: gl.constexpr) -> None:
    """It is reordered so that a thread stores four neighbours at once. `fused_dq.finish_dq_kernel_sm90` undoes that."""
    release(dq.grad_logits, count, ONLY_ASYNC=True)
    own = buffer(dq.pieces, count) if GROUP == 0 else dq.second_piece
    by_thread = piece.reshape(4, 2, 8, piece.shape[1] // 8, 4, 2).permute(0, 3, 2, 4, 1, 5)
    wait_free(dq.pieces, count)
    own.store(by_thread.reshape(own.shape[0], own.shape[1]))
    publish(dq.pieces, count)
