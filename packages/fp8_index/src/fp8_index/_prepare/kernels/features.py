"""What queries and keys both go through before they are quantised, in float32. A tile is `[rows, features]`.

`CONFIG` is a `launch.Config`.
"""

import triton
import triton.language as tl


@triton.jit
def _partners(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Within each stretch of 2 * DISTANCE features, the two halves trade places."""
    if DISTANCE & (DISTANCE - 1) == 0:
        # This costs one shuffle between threads, and nothing within a thread.
        pairs = tl.reshape(x.to(tl.int32, bitcast=True), (x.shape[0], x.shape[1] // (2 * DISTANCE), 2, DISTANCE))
        partners = tl.reshape(tl.xor_sum(pairs, 2, keep_dims=True) ^ pairs, x.shape).to(tl.float32, bitcast=True)
    else:
        feature = tl.arange(0, x.shape[1])[None, :]
        partner = tl.where(feature // DISTANCE % 2 == 0, feature + DISTANCE, feature - DISTANCE)
        partners = tl.gather(x, tl.broadcast_to(tl.minimum(partner, x.shape[1] - 1), x.shape), 1)
    return partners


@triton.jit
def _load_angles(table: tl.tuple, token: tl.tensor, is_token: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """The entry of each feature's pair."""
    start, stride_token, stride_pair = table
    if CONFIG.interleaved:
        pair = tl.arange(0, CONFIG.block_size // 2)[None, :]
        live = is_token & (pair < CONFIG.pairs)
    else:
        feature = tl.arange(0, CONFIG.block_size)[None, :]
        pair, live = feature % CONFIG.pairs, is_token & (feature < 2 * CONFIG.pairs)
    angles = tl.load(start + token * stride_token + pair.to(tl.int64) * stride_pair, live, 0.0).to(tl.float32)
    if CONFIG.interleaved:
        angles = tl.interleave(angles, angles)
    return angles


@triton.jit
def transform(
    x: tl.tensor, cos: tl.tuple, sin: tl.tuple, token: tl.tensor, is_token: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Rotate the first features, and then apply the Hadamard transform if it is wanted.

    A table is its pointer and its two strides. `token` and `is_token` are columns.
    """
    feature = tl.arange(0, CONFIG.block_size)[None, :]
    if CONFIG.pairs > 0:
        DISTANCE: tl.constexpr = 1 if CONFIG.interleaved else CONFIG.pairs
        cosine, sine = _load_angles(cos, token, is_token, CONFIG), _load_angles(sin, token, is_token, CONFIG)
        sine = tl.where(feature // DISTANCE % 2 == 0, -sine, sine)
        x = tl.where(feature < 2 * CONFIG.pairs, x * cosine + _partners(x, DISTANCE) * sine, x)
    STAGES: tl.constexpr = CONFIG.hadamard_stages
    if STAGES > 0:
        tl.static_assert(CONFIG.size == 2**STAGES, "the transform must cover a whole row")
        for stage in tl.static_range(STAGES):
            x = _partners(x, 2**stage) + tl.where(feature & 2**stage == 0, x, -x)
        x *= CONFIG.size**-0.5
    return x
