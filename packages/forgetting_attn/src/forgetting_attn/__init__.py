"""Forgetting Transformer attention in Triton."""

from . import reference
from .api import count_forgotten, forgetting_attn_decode, parallel_forgetting_attn, pruned_share

__version__ = "0.2.0"

__all__ = ["count_forgotten", "forgetting_attn_decode", "parallel_forgetting_attn", "pruned_share", "reference"]
