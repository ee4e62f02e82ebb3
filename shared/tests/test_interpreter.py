"""The corrected interpreter rounds as PyTorch does. On a GPU, the same tests show that the hardware does too."""

import pytest
import torch
import triton
import triton.language as tl

from kernel_shared import assert_close, device_info
from kernel_shared.testing import assert_same_bits


@triton.jit
def arithmetic_kernel(x, y, results, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)
    a, b = tl.load(x + offsets), tl.load(y + offsets)
    tl.store(results + offsets, a + b)
    tl.store(results + SIZE + offsets, a - b)
    tl.store(results + 2 * SIZE + offsets, a * b)
    tl.store(results + 3 * SIZE + offsets, tl.where(a < b, a, b))


@triton.jit
def dot_kernel(x, y, product, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(product + offsets, tl.dot(tl.load(x + offsets), tl.load(y + offsets)))


@triton.jit
def cast_kernel(source, target, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)
    tl.store(target + offsets, tl.load(source + offsets).to(target.dtype.element_ty))


@triton.jit
def running_sum_kernel(x, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)
    tl.store(x + offsets, tl.cumsum(tl.load(x + offsets), 0, dtype=tl.bfloat16))


@triton.jit
def count_kernel(limit, count):
    total = 0
    for _ in range(tl.load(limit)):
        total += 1
    tl.store(count, total)


@triton.jit
def masked_copy_kernel(source, target, wanted, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)
    tl.store(target + offsets, tl.load(source + offsets, (tl.load(wanted) > 0) & (offsets < 2), -1))


def cast(values, dtype):
    result = torch.empty_like(values, dtype=dtype)
    cast_kernel[(1,)](values, result, len(values))
    return result


@pytest.fixture
def fp8(device):
    if not device_info(device).has_fp8:
        pytest.skip("this GPU has no FP8")
    return torch.float8_e4m3fn


def test_bf16_arithmetic(device):
    x, y = torch.randn(2, 512, device=device, dtype=torch.bfloat16)
    results = x.new_empty(4, 512)
    arithmetic_kernel[(1,)](x, y, results, 512, enable_fp_fusion=False)
    assert_same_bits(results, torch.stack((x + y, x - y, x * y, x.minimum(y))))


def test_bf16_dot_accumulates_in_float32(device):
    x, y = torch.randn(2, 32, 32, device=device, dtype=torch.bfloat16)
    product = torch.empty(32, 32, device=device)
    dot_kernel[(1,)](x, y, product, 32)
    assert_close(product, x.double() @ y.double())


def test_fp8_dot(device, fp8):
    # Small integers, which even the short accumulators of FP8 tensor cores sum exactly.
    x, y = torch.randint(-4, 5, (2, 32, 32), device=device).float()
    product = torch.empty(32, 32, device=device)
    dot_kernel[(1,)](x.to(fp8), y.to(fp8), product, 32)
    assert_same_bits(product, x @ y)


def test_bf16_rounds_to_nearest_even(device):
    values = 1 + torch.arange(1024, device=device) / 1024  # Every eighth is a tie.
    assert_same_bits(cast(values, torch.bfloat16), values.bfloat16())


def test_every_fp8_value_is_decoded(device, fp8):
    values = torch.arange(256, device=device).to(torch.uint8).view(fp8)
    assert_same_bits(cast(values, torch.float32), values.float())


@pytest.mark.parametrize("fraction", [0.25, 0.5, 0.75])
def test_fp8_rounds_to_nearest_even(device, fp8, fraction):
    steps = torch.arange(127, device=device).to(torch.uint8).view(fp8).float()
    between = torch.cat((steps[:-1].lerp(steps[1:], fraction), steps[:2]))
    values = torch.cat((between, -between))
    assert_same_bits(cast(values, fp8).float(), values.to(fp8).float())


def test_fp8_saturates(device, fp8):
    values = torch.tensor([449.0, 1e6, -480.0, -1e6], device=device)
    assert cast(values, fp8).float().tolist() == [448, 448, -448, -448]


def test_loop_bounds_read_from_memory(device):
    limit, count = torch.tensor([[5], [0]], dtype=torch.int32, device=device)
    count_kernel[(1,)](limit, count)
    assert count.item() == 5


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter has this limit")
def test_a_sum_of_bit_patterns_is_refused():
    with pytest.raises(triton.TritonError, match="cannot sum bf16"):
        running_sum_kernel[(1,)](torch.ones(8, dtype=torch.bfloat16), 8)


@pytest.mark.parametrize(("wanted", "expected"), [(0, [-1, -1, -1, -1]), (5, [0, 1, -1, -1])])
def test_a_scalar_comparison_can_join_a_mask(device, wanted, expected):
    source = torch.arange(4, device=device)
    target = torch.empty_like(source)
    masked_copy_kernel[(1,)](source, target, torch.tensor(wanted, device=device), 4)
    assert target.tolist() == expected
