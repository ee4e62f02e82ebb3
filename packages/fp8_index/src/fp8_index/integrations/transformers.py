"""Hugging Face transformers: `patch(model)` runs the sparse attention of DeepSeek-V3.2 and GLM-5 on these kernels."""

import inspect
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.arguments import check_flag
from .._common.dispatch import Backend
from ._sparse_layer import Step, run_layer
from ._visibility import Visibility, find_visibility

__all__ = ["Patch", "patch"]


class _Family(NamedTuple):
    interleaved_indexer: bool
    returns_indices: bool


_FAMILIES = {"DeepseekV32Model": _Family(False, False), "GlmMoeDsaModel": _Family(True, True)}


def patch(model: torch.nn.Module, *, train_indexer: bool = False, backend: Backend = None) -> "Patch":
    """Run every attention layer of `model` in memory linear in the length. Other models are not affected.

    The weights and their names stay as they are. The indexer scores in FP8, as the engines' does, so beyond
    `index_topk` tokens it selects slightly other keys than transformers' own.

    Args:
        model: A `DeepseekV32Model` or a `GlmMoeDsaModel`, or a module that holds one. The kernels need bfloat16 or
            float16, from the weights or from autocast.
        train_indexer: Whether each call in training mode, with gradients enabled, computes the loss that
            `Patch.pop_indexer_loss` returns.
        backend: "triton", "reference", or `None` for Triton on a GPU and the reference on the CPU.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    check_flag("train_indexer", train_indexer)
    found = [module for module in model.modules() if type(module).__name__ in _FAMILIES]
    if len(found) != 1:
        raise ValueError(f"model must hold one {' or '.join(_FAMILIES)}, but {type(model).__name__} holds {len(found)}")
    return Patch(found[0], train_indexer, backend)


class Patch:
    """What `patch` returns. As a context manager, it undoes the patch on exit."""

    def __init__(self, decoder: Any, train_indexer: bool, backend: Backend) -> None:
        self._family, self._train_indexer, self._backend = _FAMILIES[type(decoder).__name__], train_indexer, backend
        self._losses: list[Tensor] = []
        self._in_forward = False
        layers = [block.self_attn for block in decoder.layers]
        self._replaced = [(layer, vars(layer).get(_forward_name(layer))) for layer in layers]
        for layer, previous in self._replaced:
            if previous is not None and getattr(previous, "__func__", None) is not type(layer).forward:
                raise ValueError(f"the attention of layer {layer.layer_idx} is already patched; undo that first")
        for layer in layers:
            setattr(layer, _forward_name(layer), partial(self._attend, layer))
        self._hooks = [
            decoder.register_forward_pre_hook(self._begin, with_kwargs=True),
            decoder.register_forward_hook(self._end, always_call=True),
        ]

    def pop_indexer_loss(self) -> Tensor:
        """The last training call's `indexer_loss`, averaged over real tokens and summed over layers.

        Add it to the model's loss. Its gradient reaches only the indexers, and nothing else's reaches them.
        """
        if not self._losses:
            raise RuntimeError(
                "there is no indexer loss: it needs patch(model, train_indexer=True), and a new call in training mode"
                " with gradients enabled"
            )
        losses, self._losses = self._losses, []
        return torch.stack([loss.to(losses[-1].device) for loss in losses]).sum()

    def undo(self) -> None:
        """Restore the model. Calling this again is harmless."""
        for hook in self._hooks:
            hook.remove()
        while self._replaced:
            layer, previous = self._replaced.pop()
            name = _forward_name(layer)
            if previous is None and name == "forward":
                delattr(layer, name)
            else:
                setattr(layer, name, previous or type(layer).forward.__get__(layer))

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def _begin(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        """Given a mask for each type of layer, the model builds no dense one, and hands ours to its layers."""
        if args:
            names = list(inspect.signature(type(decoder).forward).parameters)[1:]
            kwargs = dict(zip(names, args, strict=False), **kwargs)
        tokens = kwargs.get("input_ids")
        tokens = kwargs.get("inputs_embeds") if tokens is None else tokens
        if tokens is None:
            return None  # The model refuses this itself.
        _check_settings(decoder, kwargs)
        cached = _count_cached(kwargs.get("past_key_values"))
        wants_loss = self._train_indexer and decoder.training and torch.is_grad_enabled()
        if wants_loss and cached:
            raise NotImplementedError("the indexer's loss needs unquantised keys, not a cache; call model.eval() first")
        mask, position_ids, boundaries = map(kwargs.get, ("attention_mask", "position_ids", "cu_seq_lens_q"))
        visibility = find_visibility(tokens, cached, mask, position_ids, boundaries, wants_loss)
        if wants_loss:
            self._losses = []
        self._in_forward = True
        return (), kwargs | {"attention_mask": dict.fromkeys(decoder.config.layer_types, visibility)}

    def _end(self, *_: object) -> None:
        self._in_forward = False

    def _attend(
        self,
        layer: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: object,
        past_key_values: Any = None,
        position_ids: Tensor | None = None,
        prev_topk_indices: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor | None, ...]:
        if not isinstance(attention_mask, Visibility):
            raise TypeError("a patched layer must be reached by calling its model, not on its own or through `forward`")
        if layer.training and layer.attention_dropout:
            raise NotImplementedError(f"attention_dropout must be 0 in training, got {layer.attention_dropout}")
        if attention_mask.wants_loss and self._in_forward and not torch.is_grad_enabled():
            raise NotImplementedError("the indexer's loss needs gradient checkpointing with use_reentrant=False")
        # transformers' tables hold each angle twice.
        cos, sin = (x.chunk(2, 2)[0].expand(len(hidden_states), -1, -1).flatten(0, 1) for x in position_embeddings)
        step = Step(cos, sin, attention_mask, past_key_values, self._family.interleaved_indexer, self._backend)
        out, indices, loss = run_layer(layer, hidden_states, step, prev_topk_indices)
        if loss is not None and self._in_forward:  # Checkpointing runs a layer again in the backward pass.
            self._losses.append(loss)
        return (out, None, indices) if self._family.returns_indices else (out, None)


def _forward_name(layer: torch.nn.Module) -> str:
    """Under a `device_map`, accelerate wraps `forward`, and calls the real one by this other name."""
    return "_old_forward" if "_old_forward" in vars(layer) else "forward"


def _check_settings(decoder: Any, kwargs: dict[str, Any]) -> None:
    for name, supported in (("output_attentions", False), ("is_causal", True)):
        value = getattr(decoder.config, name, None) if kwargs.get(name) is None else kwargs[name]
        if value is not None and value != supported:
            raise NotImplementedError(f"a patched model does not support {name}={value}")


def _count_cached(cache: Any) -> int:
    if cache is None:
        return 0
    if cache.is_compileable:
        raise NotImplementedError(f"a patched model needs a DynamicCache, got a {type(cache).__name__}")
    cached = cache.get_seq_length()
    if cached and cache.layers[0].values.shape[-1] != 0:
        raise ValueError("past_key_values was filled by a model that is not patched, so it holds no latents")
    return cached
