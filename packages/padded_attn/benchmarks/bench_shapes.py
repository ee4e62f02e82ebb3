"""Times the shapes of public models beside each SDPA backend, in an eager loop and on the GPU alone, in us."""

import re
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
from model_shapes import SHAPES, Shape, draw
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from kernel_shared import benchmark
from kernel_shared.measure import Case, RefusedError
from padded_attn import padded_attention

Call: TypeAlias = Callable[[], Any]

BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
TOLERANCE = 0.03  # Several times what rounding to bf16 explains.
# PyTorch's own refusals, and cuDNN's. Any other error is shown, since losing a peer would flatter us.
_REFUSAL = re.compile("No available kernel|No viable backend|No (valid )?execution plans")


def tensors(shape: Shape, device: str) -> list[Tensor]:
    """q, k, v and, in training, the output's gradient, which a loss leaves at zero for padded queries."""
    result = shape.inputs(device)
    if shape.backward:
        grad = torch.randn(shape.batch, shape.queries, shape.heads, shape.value_size, device=device, dtype=shape.dtype)
        result.append(zero_padding(grad, shape))
    return result


def zero_padding(output: Tensor, shape: Shape) -> Tensor:
    mask = shape.query_mask(str(output.device))
    return output if mask is None else output.where(mask[:, :, None, None], 0)


def timed_call(attention: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, grad: Tensor | None = None) -> Call:
    if grad is None:
        return partial(attention, q, k, v)
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]

    def call() -> Any:
        output = attention(*leaves)
        return output, *torch.autograd.grad(output, leaves, grad)

    return call


def ours(shape: Shape, device: str = "cuda") -> Call:
    key_mask = shape.key_mask(device)
    query_mask = key_mask if shape.queries == shape.keys else None  # One tensor for both, as a model passes it.
    attention = partial(padded_attention, key_mask=key_mask, query_mask=query_mask, causal=shape.causal)
    return timed_call(attention, *tensors(shape, device))


def sdpa_mask(shape: Shape, backend: SDPBackend, device: str) -> dict[str, Any]:
    """The cheapest arguments that give the right result at the real positions."""
    causal = shape.causal and shape.queries > 1  # One query sees every key.
    square = shape.queries == shape.keys
    # No real query looks ahead as far as the padding on the right.
    key_mask = None if causal and square and shape.padding == "right" else shape.key_mask(device)
    if key_mask is None:
        if square or not causal:
            return {"is_causal": causal}
        if backend != SDPBackend.CUDNN_ATTENTION:
            return {"attn_mask": causal_lower_right(shape.queries, shape.keys)}
    visible = torch.ones(1, 1, shape.queries if causal else 1, shape.keys, dtype=torch.bool, device=device)
    if causal:
        visible = visible.tril(shape.keys - shape.queries)
    if key_mask is not None:
        visible = visible & key_mask[:, None, None]
    # In every call, SDPA would convert a boolean mask, and copy one whose rows are not aligned for this backend.
    spare = -shape.keys % 16 if backend == SDPBackend.EFFICIENT_ATTENTION else 0
    bias = torch.zeros(*visible.shape[:3], shape.keys + spare, dtype=shape.dtype, device=device)[..., : shape.keys]
    # Finite, so that a tile of nothing but padding cannot give NaN.
    return {"attn_mask": bias.masked_fill_(~visible, torch.finfo(torch.float16).min)}


def sdpa(shape: Shape, backend: SDPBackend, device: str = "cuda") -> Call:
    """The call in the form that suits `backend`. The case's context is what selects that backend."""
    q, k, v, *grad = tensors(shape, device)
    if backend == SDPBackend.EFFICIENT_ATTENTION:  # It has no grouped heads, and got 71 views of one head wrong.
        k, v = (
            x[:, :, :, None].expand(-1, -1, -1, shape.heads // shape.key_heads, -1).contiguous().flatten(2, 3)
            for x in (k, v)
        )
    options = sdpa_mask(shape, backend, device)
    attention = partial(scaled_dot_product_attention, **options, enable_gqa=k.shape[2] != shape.heads)
    call = timed_call(attention, *(x.transpose(1, 2) for x in (q, k, v, *grad)))
    try:
        with warnings.catch_warnings(action="ignore"):  # A refusal comes with a warning for each backend.
            call()
    except RuntimeError as error:
        if _REFUSAL.search(str(error)):
            raise RefusedError from error
        raise
    return call


def as_ours(shape: Shape, result: Tensor | Sequence[Tensor]) -> list[Tensor]:
    """SDPA's results in our layout, with zeros for padded queries and one gradient for each key head."""
    output, *grads = (x.transpose(1, 2) for x in ([result] if isinstance(result, Tensor) else result))
    return [zero_padding(output, shape), *grads[:1], *(x.unflatten(2, (shape.key_heads, -1)).sum(3) for x in grads[1:])]


def cases(shapes: Sequence[Shape], device: str = "cuda") -> list[Case]:
    result = []
    for shape in shapes:
        result.append(Case(str(shape), benchmark.OURS, partial(ours, shape, device), compare=True))
        # cuDNN keeps its plans only in the process that built them, so precompiling would build each twice.
        peer = partial(Case, str(shape), compare=True, comparable=partial(as_ours, shape), precompile=False)
        for name, backend in BACKENDS.items():
            result.append(peer(name, partial(sdpa, shape, backend, device), context=partial(sdpa_kernel, backend)))
    return benchmark.eager_and_gpu(result, seconds=0.25)


if __name__ == "__main__":
    benchmark.main(
        cases(SHAPES),
        Path(__file__).parent / "results" / "shapes",
        draw=lambda seed, count: cases(draw(seed, count)),
        tolerance=TOLERANCE,
        summarize=True,
    )
