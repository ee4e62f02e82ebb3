"""The FP8 indexer of DeepSeek sparse attention in Triton."""

from . import reference
from .api import fp8_index

__all__ = ["fp8_index", "reference"]
