"""DeepSeek sparse attention in Triton: the FP8 indexer, its top-k, the attention, and their training."""

from . import reference
from .api import fp8_index, prepare_schedule
from .api_cache import quantize, split_packed_cache, write_cache, write_latent_cache
from .api_prepare import prepare_keys, prepare_queries
from .api_sparse import attention_target, indexer_loss, sparse_attention
from .api_topk import fp8_index_topk, topk

__version__ = "0.2.0"

__all__ = [
    "attention_target",
    "fp8_index",
    "fp8_index_topk",
    "indexer_loss",
    "prepare_keys",
    "prepare_queries",
    "prepare_schedule",
    "quantize",
    "reference",
    "sparse_attention",
    "split_packed_cache",
    "topk",
    "write_cache",
    "write_latent_cache",
]
