"""The classes that derive from vllm-omni's, and so cannot be imported without it."""

from typing import Any

from vllm_omni.diffusion.attention.backends.abstract import AttentionBackend, AttentionImpl, AttentionMetadata

from .._common.attention.heads import LARGEST_HEAD_SIZE
from ._vllm_omni_impl import PaddedAttentionImpl


class _HostedImpl(PaddedAttentionImpl, AttentionImpl):  # type: ignore[misc]
    """vllm-omni's base class adds its refusals of paged and quantised caches."""


class PaddedAttentionBackend(AttentionBackend):  # type: ignore[misc]
    supported_platforms = ("cuda", "rocm")

    @classmethod
    def supports_attention_mask(cls, attention_spec: object | None = None) -> bool:
        return True

    @classmethod
    def supports_multi_doc_packed_varlen(cls) -> bool:
        """Otherwise OmniVoice goes around the backend, and MiniMax H3 runs one request at a time."""
        return True

    @staticmethod
    def get_name() -> str:
        return "PADDED_ATTN"

    @staticmethod
    def get_impl_cls() -> type[PaddedAttentionImpl]:
        return _HostedImpl

    @staticmethod
    def get_metadata_cls() -> Any:
        return AttentionMetadata

    @staticmethod
    def get_builder_cls() -> None:
        """Diffusion models make their own metadata."""

    @staticmethod
    def get_supported_head_sizes() -> list[int]:
        return list(range(1, LARGEST_HEAD_SIZE + 1))
