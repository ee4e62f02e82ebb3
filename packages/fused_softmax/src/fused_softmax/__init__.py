"""Softmax fused with scale, mask and bias in Triton, and the attention of protein models around it."""

from . import reference
from .api import fused_softmax, pair_bias_attention

__version__ = "0.2.0"

__all__ = ["fused_softmax", "pair_bias_attention", "reference"]
