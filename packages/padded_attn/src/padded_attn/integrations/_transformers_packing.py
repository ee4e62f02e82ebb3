"""Keeps packed documents apart. Some models show their marks to the layers, and others only to the mask's builder."""

from typing import Any

import torch
from torch import Tensor

from .._common.arguments import INDICES, check_shape, check_tensor
from ._transformers_mask import PaddedAttnMask, Pattern


def show_documents_to_masks(name: str, enabled: bool) -> None:
    """Make transformers lay the documents over `name`'s causal masks even if there is a padding mask or a new cache.

    It has no hook for that, and never hands the position ids to the builder.
    """
    from transformers import masking_utils

    prepare = getattr(masking_utils, "_preprocess_mask_arguments", None)
    if prepare is None:
        return
    original = getattr(prepare, "without_documents", prepare)

    def prepare_with_documents(config: Any, *arguments: Any, **keywords: Any) -> Any:
        result = original(config, *arguments, **keywords)
        if config._attn_implementation != name or len(arguments) < 4 or len(result) != 7:
            return result
        positions, (done, real, ids, queries, keys, cached, _) = arguments[3], result
        if done or ids is not None or isinstance(real, PaddedAttnMask) or isinstance(cached, Tensor) or cached != 0:
            return result
        batch = arguments[0].shape[0]
        if not _are_of_tokens(positions, batch, queries) or (real is not None and real.shape[-1] < queries):
            return result
        ids = _from_positions(positions.to(arguments[0].device), None if real is None else real[:, :queries])
        if keys > queries:  # The empty slots of a static cache.
            ids = torch.nn.functional.pad(ids, (0, keys - queries))
        return (done, real, ids.expand(batch, -1), *result[3:])

    prepare_with_documents.without_documents = original  # type: ignore[attr-defined]
    masking_utils._preprocess_mask_arguments = prepare_with_documents if enabled else original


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
    elif _are_of_tokens(marks, batch, queries):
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


def _are_of_tokens(positions: Any, batch: int, tokens: int) -> bool:
    """Whether they could mark documents. Positions with more axes are those of image patches, and have many zeros."""
    if not isinstance(positions, Tensor) or positions.ndim != 2 or tokens == 1:
        return False
    return positions.shape[1] == tokens and (positions.shape[0] == 1 or positions.shape[0] == batch)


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
