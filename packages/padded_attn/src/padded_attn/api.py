"""The public functions."""

from typing import Literal, overload

from torch import Tensor

from . import reference
from ._attention.call import attend, attend_plain
from ._attention.checks import packed_inputs, split_window
from ._attention.inputs import Inputs, Options
from ._common.arguments import KERNEL_FLOATS, check_tensor
from ._common.attention.decode.step import Step
from ._common.attention.heads import autocast, resolve_scale
from ._common.dispatch import Backend, uses_triton
from ._common.launch_cache import find_call
from ._decode.checks import check_decode
from ._decode.ops import DECODE
from ._decode.ops import Options as DecodeOptions


@overload
def padded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None = None,
    *,
    query_mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    segment_ids: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: Literal[False] = False,
    backend: Backend = None,
) -> Tensor: ...


@overload
def padded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None = None,
    *,
    query_mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    segment_ids: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: Literal[True],
    backend: Backend = None,
) -> tuple[Tensor, Tensor]: ...


def padded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None = None,
    *,
    query_mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    segment_ids: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    backend: Backend = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention among the real tokens of a padded batch. The padding may sit anywhere.

    Args:
        q: `[B, Sq, HQ, K]` in fp16, bf16 or fp32.
        k: `[B, Sk, H, K]`. HQ is a multiple of H, and K is from 1 to 256.
        v: `[B, Sk, H, V]`. V is from 1 to 256.
        key_mask: `[B, Sk]` or `[B, 1, 1, Sk]`, bool or integer, true for a real token. It never hides a query.
        query_mask: `[B, Sq]`, likewise. In self-attention, pass the same mask as both.
        causal: Query i sees only the keys up to `i + Sk - Sq`, which aligns the last query with the last key.
        scale: Defaults to `K ** -0.5`.
        window: `(left, right)`. Query i stands at `p = i + Sk - Sq`, and sees only the keys from `p - left` to
            `p + right`. `None` on a side is no limit. Padding counts in these distances.
        segment_ids: `[B, S]` of any integers, with Sq == Sk. A token sees only those with an equal id. It is fastest
            if equal ids lie together.
        softcap: With a cap c, the logit is `c * tanh(scale * q.k / c)`, before the bias.
        sinks: `[HQ]`. One more logit in each query's softmax and log-sum-exp, with a value of zero.
        bias: Broadcasts to `[B, HQ, Sq, Sk]`, and is added to the logits. `-inf` hides a key from a query, and so
            does the least finite bf16 or float32. A bool one is a mask, true for visible.
        dropout_p: The share of the weights to drop. The rest are rescaled. It follows `torch.manual_seed`.
        return_lse: Also return the log-sum-exp of each query's logits, float32 `[B, Sq, HQ]`.
        backend: "triton", "reference", or `None` for Triton on a GPU and the reference on the CPU.

    Returns:
        `[B, Sq, HQ, V]` in q's dtype. A hidden query, or one that sees no key and has no sink, gives zeros and a
        log-sum-exp of `-inf`. Tokens that the two masks hide have no effect even if they hold NaN, and get zero
        gradients. Gradients flow from both results to q, k, v, `sinks` and `bias`.
    """
    unset = window is None and segment_ids is None and softcap is None and sinks is None and bias is None
    if unset and isinstance(dropout_p, float) and dropout_p == 0:
        results = attend_plain(q, k, v, key_mask, query_mask, Options(causal, scale, return_lse, backend))
    else:
        options = Options(causal, scale, return_lse, backend, False, *split_window(window), softcap, dropout_p)
        results = attend(Inputs(q, k, v, key_mask, query_mask, sinks, bias, segment_ids), options)
    return results if return_lse else results[0]


@overload
def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: Literal[False] = False,
    backend: Backend = None,
) -> Tensor: ...


@overload
def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: Literal[True],
    backend: Backend = None,
) -> tuple[Tensor, Tensor]: ...


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    backend: Backend = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention within each of several sequences that lie end to end.

    Args:
        q: `[Tq, HQ, K]`.
        k: `[Tk, H, K]`.
        v: `[Tk, H, V]`.
        cu_seqlens_q: int32 or int64 `[sequences + 1]`, never decreasing. Sequence s has the queries from entry s up
            to entry s + 1, and may be empty.
        cu_seqlens_k: Likewise for the keys. Defaults to `cu_seqlens_q`.

    The other arguments are those of `padded_attention`. For `causal` and `window`, each sequence's last query stands at
    its last key.

    Returns:
        `[Tq, HQ, V]`, and with `return_lse` also float32 `[Tq, HQ]`. Tokens outside every sequence are hidden, and
        so are keys that no query of their sequence sees. Sequences share tiles, so a NaN or an infinity in any other
        token can spread to the neighbouring sequences.
    """
    options = Options(causal, scale, return_lse, backend, False, *split_window(window), softcap, dropout_p)
    results = attend(packed_inputs(q, k, v, cu_seqlens_q, cu_seqlens_k, sinks), options)
    return results if return_lse else results[0]


@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    seq_start: Tensor | None = None,
    return_lse: Literal[False] = False,
    backend: Backend = None,
) -> Tensor: ...


@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    seq_start: Tensor | None = None,
    return_lse: Literal[True],
    backend: Backend = None,
) -> tuple[Tensor, Tensor]: ...


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    seq_start: Tensor | None = None,
    return_lse: bool = False,
    backend: Backend = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Causal attention of each request's new tokens to its cache, which already holds them.

    One call takes single tokens, speculative tokens and chunks of prompts in any mix. Lengths and tables are read only
    on the GPU, so a CUDA graph sees them when they are edited in place.

    Args:
        q: `[B, Sq, HQ, K]`, or `[T, HQ, K]` with `cu_seqlens_q`. A request's last query stands at its last key.
        k_cache: `[pages, P, H, K]`, where P is a power of two.
        v_cache: `[pages, P, H, V]`.
        block_table: int32 or int64 `[B, N]`. Token t of request b is row `t % P` of page `block_table[b, t // P]`. A
            page outside the pool is hidden. With `None`, request b has page b. With that or N = 1, P may be any size.
        cache_seqlens: `[B]`, each request's tokens, the new ones included. It is clamped to `[0, N x P]`. Other rows of
            the caches have no effect, even as NaN.
        cu_seqlens_q: `[B + 1]`, never decreasing. Request b has the queries from entry b up to entry b + 1, if any.
        seq_start: `[B]` or `[B, H]`, the first token that is seen, as after left padding.

    The other arguments are those of `padded_attention`. Pages that lie before every query's window are not read.

    Returns:
        q's shape and dtype with V features, and with `return_lse` also float32 without that axis. A query that belongs
        to no request, or sees no key and has no sink, gives zeros and a log-sum-exp of `-inf`. There is no gradient.
    """
    q, k_cache, v_cache = autocast(q, k_cache, v_cache)
    left, right = split_window(window)
    tensors = (q, k_cache, v_cache, cache_seqlens, seq_start, block_table, cu_seqlens_q, sinks)
    options = DecodeOptions(scale, left, softcap, right, return_lse, backend)
    key, call = find_call(paged_attention, tensors, options)
    if call is None:
        check_decode(Step._make((*tensors[:3], None, *tensors[3:7])), sinks, options)
        if not uses_triton(backend, q.device):
            return reference.paged_attention(
                *(q, k_cache, v_cache, block_table, cache_seqlens),
                cu_seqlens_q=cu_seqlens_q,
                scale=scale,
                window=window,
                softcap=softcap,
                sinks=sinks,
                seq_start=seq_start,
                return_lse=return_lse,
            )
        check_tensor("q", q, KERNEL_FLOATS)
        call = DECODE.prepare(key, tensors, options._replace(scale=resolve_scale(scale, q)))
    results = call(*tensors)
    return results if return_lse else results[0]
