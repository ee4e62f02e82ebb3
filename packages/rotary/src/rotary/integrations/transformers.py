"""Hugging Face transformers: `patch(model)` makes the attention layers of one model rotate with the kernel."""

import torch

from ._patching import Patcher
from ._report import Patch

__all__ = ["Patch", "patch"]


def patch(model: torch.nn.Module, *, fuse_norm: bool = False) -> Patch:
    """Replace each rotation function that `model`'s layers call, if a probe shows that the kernel gives the same bits.

    Other models, even of the same class, are not affected. A call of a kind that the probe did not cover, or on a
    device that the kernel does not run on, still goes to the model's own function. A layer whose settings keep it
    from the kernel is left alone, and one whose inputs decide is reported as conditional.

    Args:
        fuse_norm: Also compute an RMSNorm of each head that comes just before the rotation, as `rms_norm_rotary`
            does. That changes the last bits of the results, and rules out second derivatives.
    """
    patcher = Patcher(model, fuse_norm)
    for name, layer in patcher.layers:
        patcher.patch_forward(name, layer)
    return patcher.report
