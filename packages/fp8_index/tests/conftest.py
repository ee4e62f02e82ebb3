"""Random batches, and the comparison with the float64 reference."""

import itertools

import pytest
import torch

from fp8_index import fp8_index, reference
from kernel_shared import assert_close
from kernel_shared.testing import assert_same_bits


@pytest.fixture
def make_batch(device):
    def make(q_lens=(3, 1, 6), k_lens=(70, 33, 9), heads=16, size=32, page_size=16):
        """The tensor arguments by name. Pages are shuffled, and every slot past a request's length holds NaN."""
        requests, rows = len(q_lens), sum(q_lens)
        max_pages = max(k_lens, default=0) // page_size + 1
        table = torch.randperm(requests * max_pages, device=device).view(requests, max_pages)
        lengths = torch.tensor(k_lens, dtype=torch.int32, device=device)
        unused = torch.arange(max_pages * page_size, device=device) >= lengths[:, None]
        poison = torch.zeros(requests * max_pages, page_size, device=device)
        poison[table] = torch.where(unused, torch.nan, 0.0).view(requests, max_pages, page_size)
        return {
            "q": torch.randn(rows, heads, size, device=device).to(torch.float8_e4m3fn),
            "q_s": torch.randn(rows, heads, device=device),
            "k_cache": (torch.randn(*poison.shape, size, device=device) + poison[..., None]).to(torch.float8_e4m3fn),
            "k_s_cache": torch.randn_like(poison) + poison,
            "cu_seqlen_q": torch.tensor([0, *itertools.accumulate(q_lens)], device=device),
            "k_seqlens": lengths,
            "block_offset": table,
        }

    return make


@pytest.fixture
def assert_matches_reference(device):
    # FP8 tensor cores keep about 14 bits as they accumulate. The interpreter keeps all of float32's.
    rms = 2.0**-9 if device.type == "cuda" else None

    def check(batch, result=None, **options):
        """Compare `result`, by default the kernel's scores and counts, with the reference."""
        scores, counts = result or fp8_index(**batch, **options, return_row_k_seqlens=True, backend="triton")
        exact = batch | {name: batch[name].double() for name in ("q_s", "k_s_cache")}
        expected, expected_counts = reference.fp8_index(**exact, **options, return_row_k_seqlens=True)
        assert scores.dtype == torch.float32
        assert_same_bits(counts, expected_counts)
        if options.get("trim_causal_tail"):
            scores = scores.where(torch.arange(scores.shape[1], device=device) < counts[:, None], -torch.inf)
        assert_close(scores, expected, rms=rms)
        return scores, counts

    return check


@pytest.fixture
def transformed():
    def transform(x, cos, sin, interleaved=False, hadamard=False):
        """In float64, by complex products and an explicit matrix."""
        x, pairs, size = x.to(torch.float64, copy=True), cos.shape[1], x.shape[-1]
        turn = torch.complex(cos.double(), sin.double()).view(len(x), *[1] * (x.ndim - 2), pairs)
        real = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
        imaginary = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
        product = torch.complex(x[..., real], x[..., imaginary]) * turn
        x[..., real], x[..., imaginary] = product.real, product.imag
        if not hadamard:
            return x
        return x @ x.new_tensor([[(-1) ** (i & j).bit_count() for i in range(size)] for j in range(size)]) / size**0.5

    return transform


@pytest.fixture
def assert_quantizes():
    def check(values, scales, exact, ue8m0=False):
        """The scales are those of `exact`, and each value is its nearest in e4m3, but for float32's rounding."""
        slack, scales = 2.0**-18, scales.double()
        excess = scales / (exact.abs().amax(-1).clamp(min=1e-4) / 448)
        assert ((excess > 1 - slack) & (excess < (2 if ue8m0 else 1) + slack)).all()
        assert not ue8m0 or (scales.frexp().mantissa == 0.5).all()
        wanted = exact / scales[..., None]
        half_step = wanted.abs().clamp(min=2.0**-6).log2().floor().exp2() / 16
        assert ((values.double() - wanted).abs() <= half_step + 448 * slack).all()

    return check
