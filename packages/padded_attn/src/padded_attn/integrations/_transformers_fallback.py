"""What the kernels do not run: calls that go to PyTorch, and models that have attention code of their own."""

import sys
import warnings
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from .._attention.inputs import Inputs, Options
from .._common.attention.heads import LARGEST_HEAD_SIZE
from ._sdpa_conventions import combine_biases

_said: set[str] = set()


def say_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        warnings.warn(message, stacklevel=2)


def beyond_the_kernels(query: Tensor, value: Tensor) -> str | None:
    """What about this call the kernels cannot do, if anything."""
    if query.shape[3] > LARGEST_HEAD_SIZE or value.shape[3] > LARGEST_HEAD_SIZE:
        return f"heads of more than {LARGEST_HEAD_SIZE} features"
    if query.dtype == torch.float64 and query.is_cuda:
        return "float64"
    return None


def attend_by_sdpa(inputs: Inputs, options: Options) -> Tensor:
    """Takes `[B, H, S, D]` and returns `[B, S, H, D]`."""
    if options.softcap is not None:
        raise NotImplementedError("padded_attn cannot fall back to PyTorch's attention, which has no softcap")
    q, k, v = inputs[:3]
    queries, keys = q.shape[2], k.shape[2]
    # With a mask, PyTorch's fused kernels take no grouped heads.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    visible = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=q.device)
    if options.causal or options.right is not None:
        visible = visible.tril(keys - queries + (0 if options.causal else options.right or 0))
    if options.left is not None:
        visible = visible.triu(keys - queries - options.left)
    if inputs.key_mask is not None:
        visible = visible & inputs.key_mask.bool()[:, None, None]
    if inputs.segment_ids is not None:
        visible = visible & (inputs.segment_ids[:, None, :, None] == inputs.segment_ids[:, None, None])
    mask = combine_biases(inputs.bias, visible)
    if inputs.sinks is not None:
        # A sink is a key of zeros whose bias is its logit.
        rows = (*q.shape[:3], -1)
        mask = combine_biases(q.new_zeros(()), mask)
        mask = torch.cat([mask.expand(rows), inputs.sinks[:, None, None].expand(rows)], 3)
        k, v = pad(k, (0, 0, 0, 1)), pad(v, (0, 0, 0, 1))
    mask = mask.to(q.dtype) if mask.is_floating_point() else mask
    out = scaled_dot_product_attention(q, k, v, mask, options.dropout_p, scale=options.scale)
    return out.transpose(1, 2).contiguous()


def spare_models_with_own_attention(name: str) -> None:
    """Make such a model load with its default attention, and say so, when it is asked for `name`.

    transformers accepts any registered name for any model. These would then fail on a table of their attention classes,
    or run their own code without a word.
    """
    from transformers import PreTrainedModel

    choose = PreTrainedModel.get_correct_attn_implementation
    if getattr(choose, "spares", None) == name:
        return

    @wraps(choose)
    def choose_or_spare(model: Any, requested_attention: str | None, *arguments: Any, **keywords: Any) -> str:
        if requested_attention != name or not _has_own_attention(type(model)):
            return choose(model, requested_attention, *arguments, **keywords)
        say_once(
            f"{model.config.model_type} computes attention with code of its own, which {name} cannot replace, so it "
            "keeps its default attention"
        )
        return choose(model, None, *arguments, **keywords)

    choose_or_spare.spares = name  # type: ignore[attr-defined]
    PreTrainedModel.get_correct_attn_implementation = choose_or_spare


def _has_own_attention(model_class: type) -> bool:
    """Only transformers' own files are judged, since each holds one whole family. A user's file may hold anything."""
    files = [base.__module__ for base in model_class.__mro__ if base.__module__.startswith("transformers.models.")]
    if not files:
        return False
    names = vars(sys.modules[files[0]])
    if any(name.endswith("_ATTENTION_CLASSES") for name in names):
        return True
    return "ALL_ATTENTION_FUNCTIONS" not in names and any(
        "Attention" in name and isinstance(x, type) and issubclass(x, torch.nn.Module) for name, x in names.items()
    )
