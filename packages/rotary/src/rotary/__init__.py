"""Rotary position embedding in Triton."""

from . import reference
from .api import apply_rotary_pos_emb, rms_norm_rotary, rotary_embedding

__version__ = "0.2.0"

__all__ = ["apply_rotary_pos_emb", "reference", "rms_norm_rotary", "rotary_embedding"]
