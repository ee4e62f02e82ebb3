"""The small causal call at which both attention packages time an eager loop and a first call."""

import importlib
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from . import benchmark
from .measure import Case
from .timing import wall_seconds

BATCH, TOKENS, Q_HEADS, K_HEADS, HEAD_SIZE = 2, 512, 16, 8, 128
HEADS = f"{Q_HEADS}/{K_HEADS} heads of {HEAD_SIZE}"
# Neither is a multiple of 16, and they are short enough to be given other tiles than the first length.
_LATER_LENGTHS = (200, 97)

Contender: TypeAlias = Callable[[int, torch.dtype], tuple[Callable[..., Tensor], list[Tensor]]]
"""Given a length and a dtype, returns a function and its inputs, all of which get gradients."""


def inputs(tokens: int, dtype: torch.dtype, batch: int = BATCH) -> list[Tensor]:
    shapes = [(batch, tokens, heads, HEAD_SIZE) for heads in (Q_HEADS, K_HEADS, K_HEADS)]
    return [torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes]


def causal_sdpa(*qkv: Tensor) -> Tensor:
    out = scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), is_causal=True, enable_gqa=True)  # type: ignore[arg-type,misc]
    return out.transpose(1, 2)


def sdpa(tokens: int, dtype: torch.dtype) -> tuple[Callable[..., Tensor], list[Tensor]]:
    """PyTorch's own choice of kernel, with no mask."""
    return causal_sdpa, inputs(tokens, dtype)


class Form(NamedTuple):
    backward: bool
    autocast: bool
    """Whether the inputs are float32, and cast to bf16 inside the call."""

    def __str__(self) -> str:
        passes = "with backward" if self.backward else "forward"
        return f"{_shape(TOKENS)}, {'autocast, ' * self.autocast}{passes}"

    def prepare(self, contender: Contender) -> Callable[[], Any]:
        attention, tensors = contender(TOKENS, torch.float32 if self.autocast else torch.bfloat16)
        if self.autocast:
            # Around a whole loop, autocast would cast each leaf only once, and would cover the backward pass too.
            attention = torch.autocast("cuda", torch.bfloat16)(attention)
        if self.backward:
            return benchmark.with_backward(attention, *tensors)
        return partial(torch.no_grad()(attention), *(x.requires_grad_() for x in tensors))


FORMS = [Form(backward, autocast) for autocast in (False, True) for backward in (False, True)]


def first_calls_main(ours: Contender, results_folder: Path) -> None:
    """Time the first training call with an empty cache, and then at new lengths. The process must be a fresh one."""
    labels = {TOKENS: "first training call", **dict.fromkeys(_LATER_LENGTHS, "next new length")}
    case = partial(Case, contender=benchmark.OURS, timer=wall_seconds, precompile=False)
    cases = [
        case(f"{_shape(tokens)}, {label} in s", prepare=partial(_never_called, ours, tokens))
        for tokens, label in labels.items()
    ]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        os.environ["TRITON_CACHE_DIR"] = empty
        benchmark.main(cases, results_folder)


def _shape(tokens: int) -> str:
    return f"B={BATCH}, S={tokens}, {HEADS}, causal"


def _never_called(contender: Contender, tokens: int) -> Callable[[], Any]:
    attention, tensors = contender(tokens, torch.bfloat16)
    leaves = [x.requires_grad_() for x in tensors]
    grad_output = torch.randn_like(leaves[0])
    # Any training job pays for these, whatever its attention: the import, and autograd's own start.
    importlib.import_module("triton")
    torch.autograd.grad(leaves[0] * 2, leaves[0], grad_output)
    return lambda: torch.autograd.grad(attention(*leaves), leaves, grad_output)
