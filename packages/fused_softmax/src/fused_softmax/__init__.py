"""Softmax fused with scale, mask and bias in Triton."""

from . import reference
from .api import fused_softmax

__all__ = ["fused_softmax", "reference"]
