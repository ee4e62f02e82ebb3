"""Refusals and their messages."""

import torch
from torch import Tensor

from .._common.arguments import FLOATS, INDICES, KERNEL_FLOATS, check_flag, check_int, check_shape, check_tensor
from .._common.overlap import repeats_elements


def check_rotation(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_embed: Tensor | None,
    k_embed: Tensor | None,
    complex_mode: bool,
) -> None:
    check_tensor("q", q, FLOATS)
    if q.ndim < 3:
        raise ValueError(f"q must have shape [..., T, HQ, D], got {list(q.shape)}")
    if k is not None:
        check_tensor("k", k, (q.dtype,), q.device)
        check_shape("k", k, "..., T, H, D", (*q.shape[:-2], None, q.shape[-1]))
    check_flag("complex_mode", complex_mode)
    _check_tables(cos, sin, q, complex_mode)
    if q_embed is not None:
        _check_output("q_embed", q_embed, q)
    if k_embed is not None:
        if k is None:
            raise ValueError("k_embed must be None when k is None, got a tensor")
        if k_embed is q_embed:
            raise ValueError("q_embed and k_embed must be different tensors, got the same one twice")
        _check_output("k_embed", k_embed, k)


def check_kernel_limits(q: Tensor, cos: Tensor, sin: Tensor) -> None:
    check_tensor("q", q, KERNEL_FLOATS)
    check_tensor("cos", cos, KERNEL_FLOATS)
    if cos.requires_grad or sin.requires_grad:
        check_constant_tables(torch.is_grad_enabled())


def check_constant_tables(need_gradient: bool) -> None:
    """The backward pass checks this again, because neither `vmap` nor an exported graph shows it at the call."""
    if need_gradient:
        raise ValueError(
            "cos and sin must not require a gradient, since the kernel computes none for them; "
            "detach them or pass backend='reference'"
        )


def checked_heads(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cache: Tensor,
    is_neox: bool,
    offset: int,
    inverse: bool,
) -> tuple[Tensor, Tensor | None]:
    """Check the arguments of `rotary_embedding`, and return `query` and `key` viewed as `[..., T, heads, D]`."""
    check_tensor("query", query, FLOATS)
    check_tensor("positions", positions, INDICES, query.device)
    if positions.ndim not in (1, 2):
        raise ValueError(f"positions must have shape [T] or [B, T], got {list(positions.shape)}")
    check_int("head_size", head_size, 1)
    check_flag("is_neox", is_neox)
    check_int("rope_dim_offset", offset, 0)
    check_flag("inverse", inverse)
    check_tensor("cos_sin_cache", cache, FLOATS, query.device)
    if cache.ndim != 2 or cache.shape[1] % 2 or cache.shape[1] > head_size:
        raise ValueError(
            f"cos_sin_cache must have shape [rows, R] with an even R of at most head_size = {head_size}, "
            f"got {list(cache.shape)}"
        )
    if offset + cache.shape[1] > head_size:
        raise ValueError(
            f"rope_dim_offset must be at most head_size - R = {head_size} - {cache.shape[1]}, "
            f"so that the rotated features lie within a head, got {offset}"
        )
    q = _checked_heads("query", query, positions, head_size)
    if key is None:
        return q, None
    check_tensor("key", key, (query.dtype,), query.device)
    if key is query:
        raise ValueError("query and key must be different tensors, got the same one twice")
    return q, _checked_heads("key", key, positions, head_size)


def check_cache_kernel_limits(query: Tensor, cache: Tensor) -> None:
    check_tensor("query", query, KERNEL_FLOATS)
    check_tensor("cos_sin_cache", cache, KERNEL_FLOATS)
    if cache.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "cos_sin_cache must not require a gradient, since the kernel computes none for it; "
            "detach it or pass backend='reference'"
        )


def as_batched(table: Tensor, q: Tensor) -> Tensor:
    """A table in any accepted form, viewed as `[B or 1, T, R]`."""
    tokens = q.shape[-3]
    batch = q.shape[-4] if q.ndim > 3 else 1
    shape = table.shape
    if table.ndim == 2 and shape[0] == tokens:
        return table.unsqueeze(0)
    if table.ndim in (3, 4) and shape[1] == tokens and (shape[0] == 1 or shape[0] == batch):
        if table.ndim == 3:
            return table
        if shape[2] == 1:
            return table.squeeze(2)
    if table.ndim == 3 and shape[0] == tokens and shape[1] == 1:
        return table.transpose(0, 1)
    raise ValueError(
        "cos and sin must have shape [T, R], [T, 1, R], [B or 1, T, R] or [B or 1, T, 1, R], "
        f"with B = {batch} and T = {tokens} from q's shape {list(q.shape)}, got {list(shape)}"
    )


def as_heads(x: Tensor, positions: Tensor, head_size: int) -> Tensor:
    """A query or key of `rotary_embedding`, viewed as `[..., T, heads, D]`."""
    return x if x.ndim == positions.ndim + 2 else x.unflatten(-1, (x.shape[-1] // head_size, head_size))


def _check_tables(cos: Tensor, sin: Tensor, q: Tensor, complex_mode: bool) -> None:
    check_tensor("cos", cos, FLOATS, q.device)
    check_tensor("sin", sin, (cos.dtype,), q.device)
    if sin.shape != cos.shape:
        raise ValueError(f"sin must have cos's shape {list(cos.shape)}, got {list(sin.shape)}")
    if cos.ndim < 2:
        raise ValueError(f"cos and sin must have a row for each token, such as [T, R], got {list(cos.shape)}")
    width, head_size = cos.shape[-1], q.shape[-1]
    if complex_mode and 2 * width > head_size:
        raise ValueError(f"with complex_mode, cos and sin must be at most D/2 = {head_size // 2} wide, got {width}")
    if not complex_mode and (width > head_size or width % 2):
        raise ValueError(f"cos and sin must have an even width of at most D = {head_size}, got {width}")


def _check_output(name: str, output: Tensor, source: Tensor) -> None:
    check_tensor(name, output, (source.dtype,), source.device)
    check_shape(name, output, "..., T, H, D", tuple(source.shape))
    if repeats_elements(output):
        raise ValueError(f"{name} must not be an expanded tensor, got strides {list(output.stride())}")


def _checked_heads(name: str, x: Tensor, positions: Tensor, head_size: int) -> Tensor:
    if repeats_elements(x):
        raise ValueError(f"{name} must not be an expanded tensor, got strides {list(x.stride())}")
    if x.shape[: positions.ndim] == positions.shape and (
        (x.ndim == positions.ndim + 2 and x.shape[-1] == head_size)
        or (x.ndim == positions.ndim + 1 and x.shape[-1] % head_size == 0)
    ):
        return as_heads(x, positions, head_size)
    raise ValueError(
        f"{name} must have the shape of positions, {list(positions.shape)}, followed by [H * D] or [H, D] "
        f"with D = head_size = {head_size}, got {list(x.shape)}"
    )
