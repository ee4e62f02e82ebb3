"""vllm-omni: call `register()` in every worker process, then select the backend "TORCH_SDPA"."""

from ._vllm_omni_impl import PaddedAttentionImpl

__all__ = ["PaddedAttentionImpl", "register"]


def register(replaces: str = "TORCH_SDPA") -> str:
    """Put the kernel behind one of vllm-omni's backend names, before any model is built, and return that name.

    The list of names is closed, so one must be given up. The default needs no other package, and is not the automatic
    choice on a GPU that has FlashAttention.
    """
    from vllm_omni.diffusion.attention.backends.registry import (
        DiffusionAttentionBackendEnum,
        register_diffusion_backend,
    )

    from ._vllm_omni_backend import PaddedAttentionBackend

    register_diffusion_backend(DiffusionAttentionBackendEnum[replaces])(PaddedAttentionBackend)
    return replaces
