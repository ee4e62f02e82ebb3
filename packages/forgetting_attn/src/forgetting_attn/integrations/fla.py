"""Runs flash-linear-attention's `ForgettingAttention` layer on these kernels."""

import importlib
from typing import Any

from ._fla_layer import forward

__all__ = ["patch", "unpatch"]

# Kept on the class, so that fla's own method survives when two copies of this package both patch it.
_ORIGINAL = "_forward_before_forgetting_attn"


def patch() -> None:
    """Make every `ForgettingAttention`, existing or future, use these kernels. A second call changes nothing.

    Parameters, checkpoints and fla's caches stay as they are. One result differs: the layer's `window_size` applies
    in every pass, whereas fla 0.6 applies it only to the cache.
    """
    layer = _layer_class()
    if _ORIGINAL not in vars(layer):
        setattr(layer, _ORIGINAL, layer.forward)
    layer.forward = forward


def unpatch() -> None:
    """Give the layer back to fla's kernels. Does nothing if it is not patched."""
    layer = _layer_class()
    if _ORIGINAL in vars(layer):
        layer.forward = getattr(layer, _ORIGINAL)
        delattr(layer, _ORIGINAL)


def _layer_class() -> Any:
    try:
        return importlib.import_module("fla.layers.forgetting_attn").ForgettingAttention
    except ModuleNotFoundError as error:
        if error.name not in ("fla", "fla.layers", "fla.layers.forgetting_attn"):
            raise
        message = "fla's layers are not installed: run `pip install flash-linear-attention` (fla-core has only the ops)"
        raise ModuleNotFoundError(message, name=error.name) from error
