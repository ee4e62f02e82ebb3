"""The launch of appending."""

from torch import Tensor

from .._common.attention.decode.launch import MOST_KEYS, as_pool
from .._common.attention.decode.reference import capacity
from .._common.interpreter import check_interpreter
from .._common.recorder import Recorder
from .._common.sizes import ceil_div, next_power_of_two
from .kernels.append import append_kernel
from .ops import FUNCTION, Options

_ELEMENTS_PER_PROGRAM = 1024


def append(
    recorder: Recorder,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    block_table: Tensor | None,
    _: Options,
) -> None:
    # A copy is right in any interpreter, but the attention that follows would refuse only after the write.
    check_interpreter(FUNCTION, k.dtype)
    recorder.mark_written(k_cache, v_cache)
    if k.numel() == 0 or k_cache.numel() == 0:
        return
    batch, tokens, heads, key_size = k.shape
    block_size = next_power_of_two(max(key_size, v.shape[3]))
    block_heads = max(_ELEMENTS_PER_PROGRAM // block_size, 1)
    recorder.launch(
        append_kernel,
        (batch * tokens, ceil_div(heads, block_heads)),
        *(k, k.stride(), v, v.stride(), k_cache, k_cache.stride(), v_cache, v_cache.stride()),
        *(cache_seqlens, cache_seqlens.stride(0), tokens, heads, min(capacity(k_cache, block_table), MOST_KEYS)),
        *as_pool(recorder, k_cache, block_table),
        KEY_SIZE=key_size,
        VALUE_SIZE=v.shape[3],
        BLOCK_HEADS=block_heads,
        BLOCK_SIZE=block_size,
        num_warps=4,
    )
