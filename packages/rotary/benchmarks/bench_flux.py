"""Times the forward pass of one block of Flux, patched and not, in an eager loop and in GPU time."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kernel_shared import benchmark
from kernel_shared.measure import Case, import_before_forking
from rotary.integrations.diffusers import patch

HEADS, HEAD_SIZE, AXES = 24, 128, [16, 56, 56]
# Tokens of text, and the side of the image in tokens: 1024 x 1024 pixels, and 128 x 128.
SIZES = [(512, 64), (32, 8)]
BLOCKS = {"double": "FluxTransformerBlock", "single": "FluxSingleTransformerBlock"}
CONTENDERS = {benchmark.OURS: {}, "diffusers": None, "ours, fuse_norm": {"fuse_norm": True}}


def block(kind: str, text: int, side: int, options: dict[str, bool] | None) -> Callable[[], Any]:
    """It is patched with `options`, unless they are `None`."""
    from diffusers.models.transformers import transformer_flux

    width = HEADS * HEAD_SIZE
    with torch.device("cuda"):
        model = getattr(transformer_flux, BLOCKS[kind])(width, HEADS, HEAD_SIZE).bfloat16().eval()
        image, prompt = (torch.randn(1, tokens, width).bfloat16() for tokens in (side**2, text))
        grid = torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side))
        tables = transformer_flux.FluxPosEmbed(10000, AXES)(torch.cat((grid.new_zeros(text, 3), grid)))
        call = partial(model, image, prompt, torch.randn(1, width).bfloat16(), tables)
    if options is not None:
        report = patch(model, **options)
        call()
        if not (report.fused if options else report.ran):
            raise RuntimeError(f"the kernel did not run: {report}")
    return call


def cases() -> list[Case]:
    return benchmark.eager_and_gpu(
        [
            Case(
                f"Flux {kind} block: {text} text + {side**2} image",
                contender,
                partial(block, kind, text, side, options),
                context=torch.no_grad,
                compare=True,
            )
            for kind in BLOCKS
            for text, side in SIZES
            for contender, options in CONTENDERS.items()
        ]
    )


if __name__ == "__main__":
    import_before_forking("diffusers.models.transformers.transformer_flux")
    benchmark.main(cases(), Path(__file__).parent / "results" / "flux")
