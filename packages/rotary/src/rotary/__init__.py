"""Rotary position embedding in Triton."""

from . import reference
from .api import apply_rotary_pos_emb

__all__ = ["apply_rotary_pos_emb", "reference"]
