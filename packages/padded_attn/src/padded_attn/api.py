"""The public function."""

from typing import Literal, overload

from torch import Tensor

from ._attention.call import attend
from ._attention.ops import Options
from ._common.dispatch import Backend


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
        return_lse: Also return the log-sum-exp of each query's logits, float32 `[B, Sq, HQ]`.
        backend: "triton", "reference", or `None` for Triton on a GPU and the reference on the CPU.

    Returns:
        `[B, Sq, HQ, V]` in q's dtype. A hidden query, or one that sees no key, gives zeros and a log-sum-exp of
        `-inf`. Hidden tokens have no effect even if they hold NaN, and get zero gradients. Gradients flow from both
        results to q, k and v.
    """
    results = attend(q, k, v, key_mask, query_mask, Options(causal, scale, return_lse, backend))
    return results if return_lse else results[0]
