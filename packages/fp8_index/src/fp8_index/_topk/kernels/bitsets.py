"""Sets of columns, as words of 32 bits: column n is bit n % 32 of word n // 32."""

import triton
import triton.language as tl


@triton.jit
def _transpose_step(words: tl.tensor, DISTANCE: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Words DISTANCE apart trade every other field of DISTANCE * RUN bits."""
    SHIFT: tl.constexpr = DISTANCE * RUN
    EVEN_FIELDS: tl.constexpr = 0xFFFFFFFF // (2**SHIFT + 1)
    pairs = tl.reshape(words, (words.shape[0] // (2 * DISTANCE), 2, DISTANCE))
    partner = tl.sum(pairs, 1, keep_dims=True) - pairs
    first = (pairs & EVEN_FIELDS) | ((partner & EVEN_FIELDS) << SHIFT)
    second = ((pairs >> SHIFT & EVEN_FIELDS) << SHIFT) | (partner >> SHIFT & EVEN_FIELDS)
    return tl.reshape(tl.where(tl.arange(0, 2)[None, :, None] == 0, first, second), words.shape)


@triton.jit
def pack(members: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """The words of a tile of flags in column order, of which a thread holds runs of RUN.

    Each thread first packs flags that it holds, wherever their columns are. Transposing those words among neighbouring
    threads takes a few shuffles per word, where packing in order would take as many per run.
    """
    WORDS: tl.constexpr = members.numel // 32
    RUNS: tl.constexpr = 32 // RUN
    tl.static_assert(WORDS % RUNS == 0, "words are transposed in groups of RUNS")
    place = tl.arange(0, RUNS)[:, None, None] * RUN + tl.arange(0, RUN)[None, None, :]
    bit = tl.full((RUNS, 1, RUN), 1, tl.uint32) << place.to(tl.uint32)
    words = tl.sum(tl.sum(tl.where(tl.reshape(members, (RUNS, WORDS, RUN)), bit, 0), 0), 1)
    for step in tl.static_range(5):
        if 2**step < RUNS:
            words = _transpose_step(words, 2**step, RUN)
    # With a transposed view in place of the gather, Triton would move the words between threads at every later use.
    word = tl.arange(0, WORDS)
    return tl.gather(words, word % (WORDS // RUNS) * RUNS + word // (WORDS // RUNS), 0)


@triton.jit
def count_bits(words: tl.tensor) -> tl.tensor:
    """The compiler knows this sequence, and emits one instruction."""
    words -= words >> 1 & 0x55555555
    words = (words & 0x33333333) + (words >> 2 & 0x33333333)
    return (((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def keep_first(words: tl.tensor, most: tl.tensor) -> tl.tensor:
    """The set's lowest `most` columns."""
    counts = count_bits(words)
    quota = most - (tl.cumsum(counts, 0) - counts)
    prefix = tl.zeros_like(words)
    for step in tl.static_range(5):
        longer = prefix << (16 >> step) | (2 ** (16 >> step) - 1)
        prefix = tl.where(count_bits(words & longer) <= quota, longer, prefix)
    return tl.where(counts <= quota, words, words & prefix)


@triton.jit
def store_columns(words: tl.tensor, slots: tl.tensor, stride: tl.tensor) -> None:
    """List the set's columns in ascending order."""
    counts = count_bits(words)
    slots += (tl.cumsum(counts, 0) - counts).to(tl.int64) * stride
    word_column = tl.arange(0, words.shape[0]) * 32
    for _ in tl.range(0, tl.max(counts), num_stages=1):
        rest = words & (words - 1)
        tl.store(slots, word_column + count_bits((words ^ rest) - 1), words != 0)
        slots += stride
        words = rest
