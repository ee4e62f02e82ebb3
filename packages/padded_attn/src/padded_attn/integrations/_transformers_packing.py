"""Keeps packed documents apart. What marks them reaches the layers, and usually not the builder of the mask."""

import torch
from torch import Tensor

from .._common.arguments import INDICES, check_shape, check_tensor
from ._transformers_mask import PaddedAttnMask, Pattern


def with_documents(
    module: torch.nn.Module,
    pattern: Pattern,
    mask: PaddedAttnMask | None,
    query: Tensor,
    keys: int,
    boundaries: Tensor | None,
    positions: Tensor | None,
) -> Pattern:
    """Adds the documents that `boundaries` marks, or else `positions`. `keys` counts those that `select` left."""
    marks = positions if boundaries is None else boundaries
    if marks is None:
        return pattern
    if not pattern.causal and _attends_to_another_sequence(module):
        if boundaries is not None:
            raise NotImplementedError(
                f"padded_attn packs self-attention only, but cu_seq_lens_q reached the cross-attention of "
                f"{type(module).__name__}"
            )
        return pattern
    if mask is not None and mask.packed is not None and mask.packed[0] is marks and mask.packed[1] is pattern:
        return mask.packed[2]

    batch, _, queries, _ = query.shape
    ids = None
    if boundaries is not None:
        if queries != keys:
            raise NotImplementedError(
                f"padded_attn takes cu_seq_lens_q only with as many keys as queries, got {keys} and {queries}; "
                "pass no cache that is already in use"
            )
        ids = _from_boundaries(boundaries, batch, queries)
    # Positions with more axes are those of image patches, and have many zeros.
    elif marks.ndim == 2 and marks.shape[1] == queries and (marks.shape[0] == 1 or marks.shape[0] == batch):
        if queries == keys:
            ids = _from_positions(marks, pattern.real_keys).expand(batch, queries)
        elif mask is not None and isinstance(mask.first_query, Tensor):
            _refuse_on_device(marks, pattern, mask.first_query)
    result = pattern
    if ids is not None:
        # Neither ever decreases, so the sum changes wherever one of them does.
        ids = ids if pattern.segment_ids is None else ids + pattern.segment_ids.to(ids.device)
        result = pattern._replace(segment_ids=ids)
    # torch.compile allows no side effect in a checkpointed layer.
    if mask is not None and not torch.compiler.is_compiling():
        mask.packed = marks, pattern, result
    return result


def _attends_to_another_sequence(module: torch.nn.Module) -> bool:
    """For a layer that is not causal. Models have no common flag, and the lengths may agree by chance."""
    flags = vars(module)
    return bool("Cross" in type(module).__name__ or flags.get("is_cross_attention") or flags.get("is_decoder"))


def _from_boundaries(boundaries: Tensor, batch: int, tokens: int) -> Tensor:
    """As in FlashAttention, the boundaries count through the rows of the batch."""
    check_tensor("cu_seq_lens_q", boundaries, INDICES)
    check_shape("cu_seq_lens_q", boundaries, "documents + 1", (None,))
    indices = torch.arange(batch * tokens, dtype=boundaries.dtype, device=boundaries.device)
    return torch.searchsorted(boundaries.contiguous(), indices, right=True).view(batch, tokens)


def _from_positions(positions: Tensor, real: Tensor | None) -> Tensor:
    if real is None:
        return (positions == 0).cumsum(1)
    # Left padding joins the first document, so that its results are those of an unpacked batch.
    real = real.to(positions.device)
    return ((positions == 0) & real & (real.cumsum(1) > 1)).cumsum(1)


def _refuse_on_device(positions: Tensor, pattern: Pattern, cached: Tensor) -> None:
    """Only the device knows whether an allocated static cache is empty, and segments could not serve it anyway."""
    tokens, real = positions.shape[1], pattern.real_keys
    if real is not None:
        real = real[:, :tokens] if pattern.live_keys is None else real[:, -tokens:]
    ids = _from_positions(positions, real)
    torch._assert_async(
        (ids[:, 0] == ids[:, -1]).all() | (cached.to(ids.device) != 0).all(),
        "padded_attn cannot keep packed documents apart in a static cache that is already allocated",
    )
