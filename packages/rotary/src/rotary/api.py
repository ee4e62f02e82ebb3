"""The public functions."""

from typing import overload

from torch import Tensor

from . import _sharded, reference
from ._common.dispatch import Backend, uses_triton
from ._common.launch_cache import find_call
from ._common.sharding import is_sharded
from ._norm import checks as norm_checks
from ._norm import ops as norm_ops
from ._rotate import checks
from ._rotate import ops as rotate_ops


@overload
def apply_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_embed: Tensor | None = None,
    k_embed: Tensor | None = None,
    complex_mode: bool = False,
    *,
    backend: Backend = None,
) -> tuple[Tensor, Tensor]: ...
@overload
def apply_rotary_pos_emb(
    q: Tensor,
    k: None,
    cos: Tensor,
    sin: Tensor,
    q_embed: Tensor | None = None,
    k_embed: None = None,
    complex_mode: bool = False,
    *,
    backend: Backend = None,
) -> tuple[Tensor, None]: ...
def apply_rotary_pos_emb(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_embed: Tensor | None = None,
    k_embed: Tensor | None = None,
    complex_mode: bool = False,
    *,
    backend: Backend = None,
) -> tuple[Tensor, Tensor | None]:
    """Rotate the first R features of every query and key head, and copy the rest.

    Args:
        q: `[..., T, HQ, D]` in fp16, bf16 or fp32, with any strides.
        k: `[..., T, H, D]` in q's dtype, or `None`. H may be 0.
        cos, sin: A row for each token: `[T, R]`, `[T, 1, R]`, `[B or 1, T, R]` or `[B or 1, T, 1, R]`, where B is
            q's axis before T. In q's dtype they give eager PyTorch's result bit for bit. In another dtype the
            arithmetic is float32, rounded once.
        q_embed, k_embed: Where to write the results. `q_embed=q` works in place.
        complex_mode: False computes `x * cos + rotate_half(x) * sin`, pairing feature i with i + R/2. True pairs
            features 2i and 2i + 1, and takes tables of width R/2.
        backend: "triton", "reference", or `None` for Triton on a GPU and the reference on the CPU.

    Returns:
        The rotated q, and the rotated k or `None`. Gradients flow to q and k. Tables that require a gradient need
        `backend="reference"`.
    """
    has_outputs = q_embed is not None or k_embed is not None
    tensors = (q, k, cos, sin, q_embed, k_embed) if has_outputs else (q, k, cos, sin, None)
    # With `in_place` in the key, calls in place and into other tensors do not evict each other.
    options = rotate_ops.Options(complex_mode, complex_mode, backend, q_embed is q)
    key, call = find_call(apply_rotary_pos_emb, tensors, options)
    if call is None:
        checks.check_rotation(q, k, cos, sin, q_embed, k_embed, complex_mode)
        if is_sharded(*tensors):
            given = (q, k, cos, sin, q_embed, k_embed)
            return _sharded.rotate(apply_rotary_pos_emb, *given, complex_mode=complex_mode, backend=backend)
        if not uses_triton(backend, q.device):
            return reference.apply_rotary_pos_emb(q, k, cos, sin, q_embed, k_embed, complex_mode)
        checks.check_kernel_limits(q, cos, sin)
        checks.as_batched(cos, q)  # This refuses the shapes that it cannot view.
        call = (rotate_ops.prepare_into if has_outputs else rotate_ops.prepare)(key, tensors, options)
    q_out, k_out = call(*tensors)
    return q_out if q_embed is None else q_embed, k_out if k_embed is None else k_embed


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
    *,
    rope_dim_offset: int = 0,
    inverse: bool = False,
    backend: Backend = None,
) -> None:
    """Rotate R features of every head in place, by the row of a cache that each token's position names.

    Args:
        positions: `[T]` or `[B, T]`, int32 or int64. A position outside the cache leaves its token unrotated.
        query: The shape of `positions`, followed by `[HQ * D]` or `[HQ, D]`. fp16, bf16 or fp32, with any strides.
        key: Likewise with H heads, or `None`.
        head_size: D.
        cos_sin_cache: `[rows, R]`. A row holds R/2 cosines, then R/2 sines. In a dtype other than the query's, the
            arithmetic is float32, rounded once.
        is_neox: True pairs feature i with i + R/2, and False pairs 2i with 2i + 1.
        rope_dim_offset: The first feature that rotates, from which the pairs are counted. At most D - R.
        inverse: Turn the other way, as if the sines were negated.
        backend: "triton", "reference", or `None` for Triton on a GPU and the reference on the CPU.
    """
    tensors = (query, key, cos_sin_cache, positions)
    options = rotate_ops.CacheOptions(head_size, is_neox, backend, False, rope_dim_offset, inverse)
    call_key, call = find_call(rotary_embedding, tensors, options)
    if call is None:
        if is_sharded(*tensors):
            rest = {"head_size": head_size, "is_neox": is_neox, "rope_dim_offset": rope_dim_offset, "inverse": inverse}
            return _sharded.rotate_in_place(rotary_embedding, *tensors, **rest, backend=backend)
        arguments = (positions, query, key, head_size, cos_sin_cache, is_neox)
        heads = checks.checked_heads(*arguments, rope_dim_offset, inverse)
        if not uses_triton(backend, query.device):
            reference.rotary_embedding(*arguments, rope_dim_offset=rope_dim_offset, inverse=inverse)
            return
        checks.check_cache_kernel_limits(query, cos_sin_cache)
        call = rotate_ops.prepare_in_place(call_key, tensors, heads, options._replace(interleaved=not is_neox))
    call(*tensors)


@overload
def rms_norm_rotary(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    *,
    complex_mode: bool = False,
    backend: Backend = None,
) -> tuple[Tensor, Tensor]: ...
@overload
def rms_norm_rotary(
    q: Tensor,
    k: None,
    q_weight: Tensor,
    k_weight: None,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    *,
    complex_mode: bool = False,
    backend: Backend = None,
) -> tuple[Tensor, None]: ...
def rms_norm_rotary(
    q: Tensor,
    k: Tensor | None,
    q_weight: Tensor,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    *,
    complex_mode: bool = False,
    backend: Backend = None,
) -> tuple[Tensor, Tensor | None]:
    """Normalise every head, as `x * rsqrt(mean(x ** 2) + eps) * weight`, and rotate it, in one pass.

    Args:
        q, k, cos, sin, complex_mode, backend: As for `apply_rotary_pos_emb`. The norm covers all D features, even
            where only R of them rotate.
        q_weight, k_weight: `[D]`, in fp16, bf16 or fp32. `k_weight` is `None` if k is.
        eps: Added to the mean square.

    Returns:
        New q and k in their own dtype. The arithmetic is float32, rounded once. Gradients flow to q, k and both
        weights.
    """
    tensors, options = (q, k, q_weight, k_weight, cos, sin), norm_ops.Options(complex_mode, eps, backend)
    key, call = find_call(rms_norm_rotary, tensors, options)
    if call is None:
        norm_checks.check_norm(*tensors, eps, complex_mode)
        if is_sharded(*tensors):
            rest = {"eps": eps, "complex_mode": complex_mode, "backend": backend}
            return _sharded.normalise_and_rotate(rms_norm_rotary, *tensors, **rest)
        if not uses_triton(backend, q.device):
            return reference.rms_norm_rotary(*tensors, eps, complex_mode=complex_mode)
        norm_checks.check_kernel_limits(q, q_weight, k_weight, cos, sin)
        checks.as_batched(cos, q)  # This refuses the shapes that it cannot view.
        call = norm_ops.prepare(key, tensors, options)
    return call(*tensors)
