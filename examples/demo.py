"""Checks each kernel against its PyTorch reference, and times both. Run it with `python3 bootstrap.py demo`."""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forgetting_attn import parallel_forgetting_attn
from fp8_index import fp8_index
from fused_softmax import fused_softmax
from kernel_shared import assert_close, gpu_ms
from kernel_shared.accuracy import rms_ratio
from padded_attn import padded_attention
from rotary import apply_rotary_pos_emb

ON_GPU = torch.cuda.is_available()


class Example(NamedTuple):
    shape: str
    function: Callable[..., Any]
    inputs: tuple[Tensor, ...]
    rms: float | None = None
    """The error allowed, if not `assert_close`'s default."""


def activations(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def forgetting_attn_example() -> Example:
    tokens, heads, size = (4096, 16, 128) if ON_GPU else (200, 2, 64)
    q, k, v = (activations(1, tokens, heads, size) for _ in range(3))
    log_gates = torch.empty(1, tokens, heads).uniform_(-0.1, -0.01)
    return Example(f"{tokens} tokens, {heads} heads of {size}", parallel_forgetting_attn, (q, k, v, log_gates))


def fp8_index_example() -> Example:
    requests, keys = (64, 32768) if ON_GPU else (2, 256)
    heads, size, page_size = 64, 128, 64
    pages = requests * keys // page_size
    inputs = (
        activations(requests, heads, size).to(torch.float8_e4m3fn),
        torch.randn(requests, heads),
        activations(pages, page_size, size).to(torch.float8_e4m3fn),
        torch.rand(pages, page_size),
        torch.arange(requests + 1),
        torch.full((requests,), keys),
        torch.randperm(pages).view(requests, -1),
    )
    decode = partial(fp8_index, max_q_seqlen=1, causal=True)
    # FP8 tensor cores accumulate in less than float32.
    return Example(f"{requests} requests decoding, {keys} keys each", decode, inputs, rms=2**-9)


def fused_softmax_example() -> Example:
    sequences, heads, size = (256, 4, 256) if ON_GPU else (4, 2, 48)
    logits, bias = (activations(1, count, heads, size, size) for count in (sequences, 1))
    mask = torch.rand(1, sequences, size) > 0.1
    return Example(f"{list(logits.shape)} with mask and bias", fused_softmax, (logits, mask, bias))


def padded_attn_example() -> Example:
    batch, tokens, heads, size = (4, 2048, 16, 128) if ON_GPU else (2, 200, 2, 64)
    q, k, v = (activations(batch, tokens, heads, size) for _ in range(3))
    real = torch.arange(tokens) < torch.linspace(tokens / 4, tokens, batch)[:, None]
    attend = partial(padded_attention, query_mask=real)
    return Example(f"{batch} rows padded to {tokens}, {heads} heads of {size}", attend, (q, k, v, real))


def rotary_example() -> Example:
    tokens, q_heads, k_heads, size = (16384, 32, 8, 128) if ON_GPU else (32, 8, 4, 64)
    angles = (torch.arange(tokens)[:, None] * 10000 ** (-torch.arange(0, size, 2) / size)).repeat(1, 2)
    q, k = (activations(tokens, heads, size) for heads in (q_heads, k_heads))
    inputs = (q, k, angles.cos().bfloat16(), angles.sin().bfloat16())
    return Example(f"{tokens} tokens, {q_heads}+{k_heads} heads of {size}", apply_rotary_pos_emb, inputs)


EXAMPLES = {
    "forgetting_attn": forgetting_attn_example,
    "fp8_index": fp8_index_example,
    "fused_softmax": fused_softmax_example,
    "padded_attn": padded_attn_example,
    "rotary": rotary_example,
}


def checked_error(name: str, example: Example) -> float:
    """The kernel's relative RMS error against the reference in float32. Raises `AssertionError` if it is too large."""

    def output(inputs: tuple[Tensor, ...], backend: str) -> Tensor:
        result = example.function(*inputs, backend=backend)
        return torch.cat(result, -2) if isinstance(result, tuple) else result

    widened = tuple(tensor.float() if tensor.dtype == torch.bfloat16 else tensor for tensor in example.inputs)
    actual, expected = output(example.inputs, "triton"), output(widened, "reference")
    assert_close(actual, expected, rms=example.rms, eager=output(example.inputs, "reference"), name=name)
    return rms_ratio(actual, expected)


def milliseconds(example: Example, backend: str) -> float:
    call = partial(example.function, *example.inputs, backend=backend)
    if ON_GPU:
        return gpu_ms(call)
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def use_interpreter() -> None:
    # Triton reads this when it is first imported.
    os.environ["TRITON_INTERPRET"] = "1"
    from kernel_shared import interpreter

    interpreter.install()


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if ON_GPU:
        print(f"Forward passes on {torch.cuda.get_device_name()}. A kernel's first call compiles it, and is not timed.")
    else:
        use_interpreter()
        print("torch sees no GPU, so the kernels run on small shapes under Triton's interpreter.")
        print("That checks their results. The times below say nothing about speed on a GPU.")

    speed_up_title = f"{'speed-up':>10}" if ON_GPU else ""
    print(f"\n{'':17}{'shape':43}{'RMS error':>10}{'kernel ms':>11}{'reference ms':>14}{speed_up_title}")
    for name, make_example in EXAMPLES.items():
        torch.manual_seed(0)
        with torch.device("cuda" if ON_GPU else "cpu"):
            example = make_example()
        try:
            error = checked_error(name, example)
        except AssertionError as mismatch:
            raise SystemExit(f"WRONG RESULT from {mismatch}") from mismatch
        kernel, reference = milliseconds(example, "triton"), milliseconds(example, "reference")
        speed_up = f"{reference / kernel:9.1f}x" if ON_GPU else ""
        print(f"{name:17}{example.shape:43}{error:10.1e}{kernel:11.3f}{reference:14.3f}{speed_up}", flush=True)

    print(f"\nAll {len(EXAMPLES)} kernels match their references.")
    if ON_GPU:
        print("The references are plain PyTorch. `nox -s benchmarks` times the kernels beside other fast libraries.")


if __name__ == "__main__":
    main()
