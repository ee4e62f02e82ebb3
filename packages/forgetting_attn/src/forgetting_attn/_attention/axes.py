"""The axes over which DTensors may be sharded."""

from .._common.sharding import Axes


def attention_axes(packed: bool) -> Axes:
    batch = "_" if packed else "batch"
    tokens = f"{batch} _ heads _"
    named = {"q": tokens, "k": tokens, "v": tokens, "g": f"{batch} _ heads", "cu_seqlens": "_", "seq_start": batch}
    return Axes("parallel_forgetting_attn", named, (tokens,))
