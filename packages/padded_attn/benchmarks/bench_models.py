"""Times a model's forward pass with the kernel and with its library's default attention. Times are in ms."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kernel_shared import benchmark, gpu_ms, models
from kernel_shared.measure import Case, import_before_forking
from padded_attn.integrations import diffusers as diffusers_integration
from padded_attn.integrations import transformers as transformers_integration

DOCUMENTS, DOCUMENT_TOKENS = 8, 4096
# The full model's 60 blocks are all alike, and hold 41 GB.
IMAGE_BLOCKS, IMAGE_SIDE, PROMPT_TOKENS, PROMPT_LENGTHS = 8, 64, 512, (77, 300)


def qwen3(ours: bool) -> Callable[[], Tensor]:
    """Qwen3-0.6B without its head, as used to embed documents. They are left-padded, and a quarter to wholly real."""
    model = models.qwen3().eval()
    model.set_attn_implementation(transformers_integration.register() if ours else "sdpa")
    tokens = torch.randint(model.config.vocab_size, (DOCUMENTS, DOCUMENT_TOKENS), device="cuda")
    lengths = torch.linspace(DOCUMENT_TOKENS // 4, DOCUMENT_TOKENS, DOCUMENTS, device="cuda").long()
    mask = torch.arange(DOCUMENT_TOKENS, device="cuda") >= DOCUMENT_TOKENS - lengths[:, None]
    return lambda: model(tokens, attention_mask=mask, use_cache=False).last_hidden_state[:, -1]


def qwen_image(ours: bool) -> Callable[[], Tensor]:
    """One denoising step of two 1024 x 1024 images, with prompts of different lengths."""
    from diffusers import QwenImageTransformer2DModel

    with torch.device("cuda"):
        model = QwenImageTransformer2DModel(num_layers=IMAGE_BLOCKS).bfloat16().eval()
    model.set_attention_backend(diffusers_integration.register() if ours else "native")
    batch, config = len(PROMPT_LENGTHS), model.config
    lengths = torch.tensor(PROMPT_LENGTHS, device="cuda")
    random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    inputs: dict[str, Any] = {
        "hidden_states": random(batch, IMAGE_SIDE**2, config.in_channels),
        "encoder_hidden_states": random(batch, PROMPT_TOKENS, config.joint_attention_dim),
        "encoder_hidden_states_mask": torch.arange(PROMPT_TOKENS, device="cuda") < lengths[:, None],
        "timestep": torch.full((batch,), 0.5, device="cuda"),
        "img_shapes": [[(1, IMAGE_SIDE, IMAGE_SIDE)]] * batch,
    }
    return lambda: model(**inputs).sample


def cases() -> list[Case]:
    workloads = (
        (f"Qwen3-0.6B: B{DOCUMENTS}, S{DOCUMENT_TOKENS}, left-padded", qwen3, "sdpa"),
        (
            f"Qwen-Image, {IMAGE_BLOCKS} of 60 blocks: B2, {PROMPT_TOKENS} text + {IMAGE_SIDE**2} image",
            qwen_image,
            "native",
        ),
    )
    timer = partial(gpu_ms, repeats=5)
    return [
        Case(label, contender, partial(model, contender == benchmark.OURS), timer, torch.no_grad, compare=True)
        for label, model, default in workloads
        for contender in (benchmark.OURS, default)
    ]


if __name__ == "__main__":
    import_before_forking(models.QWEN3_MODULE, "diffusers.models.transformers.transformer_qwenimage")
    benchmark.main(cases(), Path(__file__).parent / "results" / "models")
