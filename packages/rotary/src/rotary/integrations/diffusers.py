"""Hugging Face diffusers: `patch(model)` makes the attention processors of one model rotate with the kernel."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from ._patching import Patcher, Replacement, disarm
from ._report import Patch

__all__ = ["Patch", "patch"]

_OWN_CALL = "_rotary_processor_call"
"""The attribute in which a layer keeps its patched copy of the processor's `__call__`."""


def patch(model: torch.nn.Module, *, fuse_norm: bool = False) -> Patch:
    """As `integrations.transformers.patch`, for a model such as a pipeline's `transformer`.

    Each layer's processor is replaced by one of a subclass that shares its attributes. Setting another processor
    takes the patch off that layer.
    """
    patcher = Patcher(model, fuse_norm)
    classes: dict[tuple[type, object], type] = {}
    for name, layer in patcher.layers:
        processor = getattr(layer, "processor", None)
        call = type(processor).__call__ if callable(processor) and hasattr(processor, "__dict__") else None
        if replacement := patcher.replace(name, layer, call, (processor, layer)):
            kind = (type(processor), inspect.unwrap(replacement.shared))
            if kind not in classes:
                classes[kind] = _subclass(type(processor), replacement.shared)
            patcher.report._changes.append(_install(layer, classes[kind], replacement))
        else:
            patcher.patch_forward(name, layer)
    return patcher.report


def _subclass(base: type, shared: Callable[..., Any]) -> type:
    """Layers that are alike share a class and, when compiled, a function, or each block would be compiled anew."""

    @functools.wraps(shared)  # A layer passes on only the arguments that its processor's signature names.
    def call(self: object, attn: torch.nn.Module, *arguments: Any, **keywords: Any) -> Any:
        own = shared if torch.compiler.is_compiling() else getattr(attn, _OWN_CALL, base.__call__)
        return own(self, attn, *arguments, **keywords)

    return type(base.__name__, (base,), {"__call__": call})


def _install(layer: Any, subclass: type, replacement: Replacement) -> Callable[[], None]:
    """Returns the way to undo it."""
    previous, ours = layer.processor, object.__new__(subclass)  # type: ignore[var-annotated]
    ours.__dict__ = previous.__dict__  # So a setting such as the attention backend outlasts the patch.
    layer.processor = ours
    setattr(layer, _OWN_CALL, replacement.function)

    def undo() -> None:
        if vars(layer).get(_OWN_CALL) is replacement.function:
            delattr(layer, _OWN_CALL)
        if layer.processor is ours:
            layer.processor = previous
        else:
            disarm(replacement)

    return undo
