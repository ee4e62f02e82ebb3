"""Refusals and their messages."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._common.arguments import FLOATS, INDICES, check_flag, check_int, check_number, check_shape, check_tensor
from .._common.attention.heads import check_heads
from .inputs import Inputs, Options, as_batches

MASK_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def split_window(window: Sequence[int | None] | None) -> tuple[int | None, int | None]:
    if window is None:
        return None, None
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window must be a pair (left, right) of ints or None, got {window!r}")
    return window[0], window[1]


def packed_inputs(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None, sinks: Tensor | None
) -> Inputs:
    check_tensor("cu_seqlens_q", cu_seqlens_q)
    if cu_seqlens_k is None:
        cu_seqlens_k = cu_seqlens_q
        if isinstance(q, Tensor) and isinstance(k, Tensor) and q.ndim == k.ndim == 3 and q.shape[0] != k.shape[0]:
            raise ValueError(f"cu_seqlens_k is needed, since q has {q.shape[0]} tokens and k has {k.shape[0]}")
    return Inputs(q, k, v, sinks=sinks, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)


def check_attention(inputs: Inputs, options: Options) -> None:
    if inputs.cu_seqlens_q is not None:
        _check_packing(inputs)
    q, k, v = as_batches(inputs, options, *inputs[:3])
    check_heads(q, k, v, options.scale)
    check_options(options)
    batch, queries, heads, keys = *q.shape[:3], k.shape[1]
    if inputs.query_mask is not None:
        _check_mask_type("query_mask", inputs.query_mask, q.device)
        check_shape("query_mask", inputs.query_mask, "B, Sq", (batch, queries))
    if inputs.key_mask is not None:
        _check_mask_type("key_mask", inputs.key_mask, q.device)
        if inputs.key_mask.ndim == 4:
            check_shape("key_mask", inputs.key_mask, "B, 1, 1, Sk", (batch, 1, 1, keys))
        else:
            check_shape("key_mask", inputs.key_mask, "B, Sk", (batch, keys))
    if inputs.segment_ids is not None:
        check_tensor("segment_ids", inputs.segment_ids, MASK_DTYPES, q.device)
        if queries != keys:
            raise ValueError(f"segment_ids needs as many queries as keys, got {queries} and {keys}")
        check_shape("segment_ids", inputs.segment_ids, "B, S", (batch, keys))
    check_sinks(inputs.sinks, q)
    if inputs.bias is not None:
        check_tensor("bias", inputs.bias, (torch.bool, *FLOATS), q.device)
        full, shape = (batch, heads, queries, keys), inputs.bias.shape
        sizes = zip(shape[::-1], full[::-1], strict=False)
        if len(shape) > 4 or any(size != 1 and size != wanted for size, wanted in sizes):
            raise ValueError(f"bias must broadcast to [B, HQ, Sq, Sk] = {list(full)}, got {list(shape)}")


def check_sinks(sinks: Tensor | None, q: Tensor) -> None:
    if sinks is not None:
        check_tensor("sinks", sinks, FLOATS, q.device)
        check_shape("sinks", sinks, "HQ", (q.shape[-2],))


def check_options(options: Options) -> None:
    check_flag("causal", options.causal)
    check_flag("return_lse", options.return_lse)
    for name, side in (("left", options.left), ("right", options.right)):
        if side is not None:
            check_int(f"window's {name} side, unless None for no limit,", side, minimum=0)
    if options.softcap is not None:
        check_number("softcap", options.softcap)
        if not 1e-30 <= options.softcap <= 1e30:
            raise ValueError(f"softcap must be from 1e-30 to 1e30, or None for no cap, got {options.softcap}")
    check_number("dropout_p", options.dropout_p)
    if not 0 <= options.dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {options.dropout_p}")


def _check_packing(inputs: Inputs) -> None:
    for name, x in (("q", inputs.q), ("k", inputs.k), ("v", inputs.v)):
        check_tensor(name, x)
        check_shape(name, x, "T, H, D", (None, None, None))
    starts_q, starts_k = inputs.cu_seqlens_q, inputs.cu_seqlens_k
    check_tensor("cu_seqlens_q", starts_q, INDICES, inputs.q.device)
    check_tensor("cu_seqlens_k", starts_k, INDICES, inputs.q.device)
    assert starts_q is not None and starts_k is not None
    check_shape("cu_seqlens_q", starts_q, "sequences + 1", (None,))
    check_shape("cu_seqlens_k", starts_k, "sequences + 1", (starts_q.shape[0],))
    if starts_q.shape[0] == 0:
        raise ValueError("cu_seqlens_q must hold one more boundary than there are sequences, got none")


def _check_mask_type(name: str, mask: Tensor, device: torch.device) -> None:
    if isinstance(mask, Tensor) and mask.is_floating_point():
        raise TypeError(
            f"{name} must be bool or integer, true for a real token, got {mask.dtype}; "
            "for an additive mask of 0 and -inf, pass `mask == 0`"
        )
    check_tensor(name, mask, MASK_DTYPES, device)
