"""Rotary position embedding in Triton."""

from . import reference
from .api import apply_rotary_pos_emb, rms_norm_rotary, rotary_embedding

__all__ = ["apply_rotary_pos_emb", "reference", "rms_norm_rotary", "rotary_embedding"]
