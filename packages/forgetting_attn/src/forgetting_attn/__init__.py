"""Forgetting Transformer attention in Triton."""

from . import reference
from .api import parallel_forgetting_attn

__all__ = ["parallel_forgetting_attn", "reference"]
