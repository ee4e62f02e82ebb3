"""Bad arguments are refused by name."""

import pytest
import torch

from forgetting_attn import parallel_forgetting_attn


def zeros(*shape, **options):
    return lambda device: torch.zeros(*shape, **{"device": device, **options})


def indices(*shape):
    return zeros(*shape, dtype=torch.int64)


def call(device, backend, **changes):
    arguments = {"q": zeros(2, 5, 4, 8), "k": zeros(2, 5, 2, 8), "v": zeros(2, 5, 2, 6), "g": zeros(2, 5, 4), **changes}
    arguments = {name: value(device) if callable(value) else value for name, value in arguments.items()}
    return parallel_forgetting_attn(**arguments, backend=backend)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": None}, TypeError, "q must be a tensor, got NoneType"),
        ({"q": zeros(5, 4, 8)}, ValueError, r"q must have shape .* got \[5, 4, 8\]"),
        ({"q": zeros(2, 6, 4, 8)}, ValueError, "at most as many tokens as k's 5, got 6"),
        ({"k": zeros(2, 5, 2, 8, dtype=torch.half)}, TypeError, "k must have dtype torch.float32, got torch.float16"),
        ({"k": zeros(2, 5, 2, 9)}, ValueError, r"k must have shape .* got \[2, 5, 2, 9\]"),
        ({"k": zeros(2, 5, 3, 8), "v": zeros(2, 5, 3, 8)}, ValueError, "multiple of k's 3 heads, got 4"),
        ({"v": zeros(2, 5, 2, 257)}, ValueError, "v's head size must be from 1 to 256, got 257"),
        ({"v": zeros(2, 5, 2, 6, device="meta")}, ValueError, "v must be on .* got meta"),
        ({"g": zeros(2, 5, 2)}, ValueError, r"g must have shape .*\[2, 5, 4\], got \[2, 5, 2\]"),
        ({"g": indices(2, 5, 4)}, TypeError, "g must have dtype .* got torch.int64"),
        ({"scale": zeros(1)}, TypeError, "scale must be a Python number, got Tensor"),
        ({"window_size": 0}, ValueError, "window_size must be at least 1, got 0"),
        ({"window_size": 2.0}, TypeError, "window_size must be an int, got float"),
        ({"prune_tol": 1}, ValueError, "prune_tol must be at least 0 and below 1, got 1"),
        ({"prune_tol": float("nan")}, ValueError, "prune_tol .* got nan"),
        ({"cu_seqlens": indices(3)}, ValueError, "cu_seqlens needs B = 1"),
        ({"cu_seqlens": zeros(3)}, TypeError, "cu_seqlens must have dtype"),
        ({"cu_seqlens": indices(0)}, ValueError, r"cu_seqlens must have shape \[N \+ 1\], got \[0\]"),
        ({"seq_start": indices(3)}, ValueError, r"seq_start must have shape .* got \[3\]"),
    ],
)
def test_refusals(device, backend, changes, error, message):
    with pytest.raises(error, match=message):
        call(device, backend, **changes)


def test_packing_and_left_padding_exclude_each_other(make_inputs, device, backend):
    boundaries = torch.tensor([0, 5], device=device)
    with pytest.raises(ValueError, match="seq_start must be None"):
        parallel_forgetting_attn(*make_inputs(keys=5), cu_seqlens=boundaries, seq_start=boundaries[:1], backend=backend)


def test_only_the_reference_takes_float64(make_inputs):
    inputs = make_inputs(keys=5, dtype=torch.float64)
    assert parallel_forgetting_attn(*inputs, backend="reference").dtype == torch.float64
    with pytest.raises(TypeError, match=r"q must have dtype .* got torch\.float64"):
        parallel_forgetting_attn(*inputs, backend="triton")
