"""Bad arguments are refused by name."""

import pytest
import torch

from padded_attn import padded_attention


def zeros(*shape, **options):
    return lambda device: torch.zeros(*shape, **{"device": device, **options})


def mask(*shape, **options):
    return zeros(*shape, dtype=torch.bool, **options)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": zeros(3, 4, 8)}, ValueError, r"q must have shape .* got \[3, 4, 8\]"),
        ({"v": zeros(2, 4, 2, 6)}, ValueError, r"v must have shape .* got \[2, 4, 2, 6\]"),
        ({"v": zeros(2, 5, 2, 6, dtype=torch.half)}, TypeError, "v must have dtype torch.float32"),
        ({"key_mask": zeros(2, 5)}, TypeError, "key_mask must be bool or integer.* got torch.float32"),
        ({"key_mask": [[True] * 5] * 2}, TypeError, "key_mask must be a tensor, got list"),
        ({"key_mask": mask(2, 3)}, ValueError, r"key_mask must have shape .*\[2, 5\], got \[2, 3\]"),
        ({"key_mask": mask(2, 1, 3, 5)}, ValueError, r"\[2, 1, 1, 5\], got \[2, 1, 3, 5\]"),
        ({"key_mask": mask(2, 5, device="meta")}, ValueError, "key_mask must be on .* got meta"),
        ({"query_mask": mask(2, 5)}, ValueError, r"query_mask must have shape .*\[2, 3\], got \[2, 5\]"),
        ({"query_mask": zeros(2, 3)}, TypeError, "query_mask must be bool or integer"),
        ({"causal": 1}, TypeError, "causal must be a bool, got int"),
        ({"return_lse": None}, TypeError, "return_lse must be a bool"),
        ({"scale": "1"}, TypeError, "scale must be a Python number, got str"),
        ({"window": 3}, TypeError, "window must be a pair"),
        ({"window": (-1, 0)}, ValueError, "window's left side, unless None for no limit, must be at least 0, got -1"),
        ({"window": (1, 2.0)}, TypeError, "window's right side.* must be an int, got float"),
        ({"segment_ids": mask(2, 5)}, ValueError, "segment_ids needs as many queries as keys, got 3 and 5"),
        ({"segment_ids": zeros(2, 5)}, TypeError, "segment_ids must have dtype"),
        ({"q": zeros(2, 5, 4, 8), "segment_ids": mask(5)}, ValueError, "segment_ids must have shape"),
        ({"softcap": 0.0}, ValueError, "softcap must be from 1e-30 to 1e30"),
        ({"softcap": torch.nan}, ValueError, "softcap must be from 1e-30 to 1e30"),
        ({"softcap": True}, TypeError, "softcap must be a Python number"),
        ({"sinks": zeros(2)}, ValueError, r"sinks must have shape \[HQ\] = \[4\]"),
        ({"sinks": mask(4)}, TypeError, "sinks must have dtype"),
        ({"bias": zeros(2, 2, 3, 5)}, ValueError, r"bias must broadcast to .*\[2, 4, 3, 5\], got \[2, 2, 3, 5\]"),
        ({"bias": zeros(3, 5, dtype=torch.int64)}, TypeError, "bias must have dtype"),
        ({"bias": zeros(3, 5, device="meta")}, ValueError, "bias must be on"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be from 0 to 1"),
        ({"softcap": 3e38}, ValueError, "softcap must be from 1e-30 to 1e30"),
        ({"dropout_p": zeros(2)}, TypeError, "dropout_p must be a Python number"),
        ({"dropout_p": None}, TypeError, "dropout_p must be a Python number"),
    ],
)
def test_refusals(device, backend, changes, error, message):
    arguments = {"q": zeros(2, 3, 4, 8), "k": zeros(2, 5, 2, 8), "v": zeros(2, 5, 2, 6), **changes}
    with pytest.raises(error, match=message):
        padded_attention(**{key: x(device) if callable(x) else x for key, x in arguments.items()}, backend=backend)


def test_only_the_reference_takes_float64(make_inputs):
    inputs = make_inputs(keys=5, dtype=torch.float64)
    assert padded_attention(*inputs, backend="reference").dtype == torch.float64
    with pytest.raises(TypeError, match=r"q must have dtype .* got torch\.float64"):
        padded_attention(*inputs, backend="triton")
    with pytest.raises(TypeError, match=r"bias must have dtype .* got torch\.float64"):
        padded_attention(*(x.float() for x in inputs), bias=inputs[0][0, :, 0, :5], backend="triton")
