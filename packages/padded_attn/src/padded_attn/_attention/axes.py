"""The axes over which DTensors may be sharded."""

from .._common.sharding import Axes
from .inputs import Inputs, Options


def attention_axes(inputs: Inputs, options: Options) -> Axes:
    if inputs.cu_seqlens_q is not None:
        named = {
            **dict.fromkeys(("q", "k", "v"), "_ heads _"),
            "sinks": "heads",
            "cu_seqlens_q": "_",
            "cu_seqlens_k": "_",
        }
        return Axes("packed_attention", named, ("_ heads _", "_ heads"))
    has_4d_mask = inputs.key_mask is not None and inputs.key_mask.ndim == 4
    named = {
        **dict.fromkeys(("q", "k", "v"), "batch heads _ _" if options.heads_first else "batch _ heads _"),
        "key_mask": "batch _ _ _" if has_4d_mask else "batch _",
        "query_mask": "batch _",
        "segment_ids": "batch _",
        "sinks": "heads",
        "bias": "batch heads _ _",
    }
    return Axes("padded_attention", named, ("batch _ heads _", "batch _ heads"))
