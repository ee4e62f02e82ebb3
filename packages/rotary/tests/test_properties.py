"""Random shapes, strides, dtypes and positions, against the reference."""

import torch

from kernel_shared import assert_close
from kernel_shared.testing import assert_same_bits, output_and_grads
from rotary import apply_rotary_pos_emb, reference, rms_norm_rotary, rotary_embedding

SIZES_AND_ROTATED = [(128, 128), (64, 64), (80, 20), (256, 64), (64, 62), (7, 6), (2, 2), (512, 512)]


def random_heads(draws, device):
    """q, k, and how many of their features rotate."""
    dtype, (size, rotated) = draws.form(torch.float16, torch.bfloat16, torch.float32), draws.form(*SIZES_AND_ROTATED)
    lead = draws.integer(1, 3), draws.integer(1, 300 if device.type == "cuda" else 9)
    counts = draws.form((1, 1), (4, 4), (7, 1), (12, 3))
    return *draws.relaid(*(torch.randn(*lead, count, size, device=device).to(dtype) for count in counts)), rotated


def random_tables(draws, q, width):
    shape = (*draws.form(q.shape[:2], q.shape[1:2]), width)
    return draws.relaid(*torch.randn(2, *shape, device=q.device).to(q.dtype))


def train_step(function, leaves, tables, grad, **options):
    return output_and_grads(lambda *x: torch.cat(function(*x, *tables, **options), 2), leaves, grad)


def test_rotation(draws, device):
    q, k, rotated = random_heads(draws, device)
    interleaved = draws.form(False, True)
    tables = random_tables(draws, q, rotated // 2 if interleaved else rotated)
    step = (q, k), tables, torch.randn_like(torch.cat((q, k), 2))
    out, *grads = train_step(apply_rotary_pos_emb, *step, complex_mode=interleaved, backend="triton")
    expected, *expected_grads = train_step(reference.apply_rotary_pos_emb, *step, complex_mode=interleaved)
    assert_same_bits(out, expected)
    for got, wanted in zip(grads, expected_grads, strict=True):
        assert_close(got, wanted)
    apply_rotary_pos_emb(q, k, *tables, q, k, interleaved, backend="triton")
    assert_same_bits(torch.cat((q, k), 2), expected)


def test_positions(draws, device):
    q, k, rotated = random_heads(draws, device)
    rows = draws.integer(1, 50)
    positions = torch.randint(-3, rows + 3, q.shape[:2], device=device, dtype=draws.form(torch.int32, torch.int64))
    positions[0, 0] = draws.choice(0, torch.iinfo(positions.dtype).min, torch.iinfo(positions.dtype).max)
    cache = torch.randn(rows, rotated, device=device).to(draws.form(q.dtype, q.dtype, torch.float32))
    (positions, cache), is_neox = draws.relaid(positions, cache), draws.form(False, True)
    spare = q.shape[3] - rotated
    options = {"rope_dim_offset": draws.form(0, spare // 2, spare), "inverse": draws.form(False, True)}
    expected = q.clone(), k.clone()
    reference.rotary_embedding(positions, *expected, q.shape[3], cache, is_neox, **options)
    # With a gradient, the kernel writes new tensors, and so copies the features that do not rotate.
    traced = [x.detach().requires_grad_().clone() for x in (q, k)]
    for states in (traced, (q, k)):
        rotary_embedding(positions, *states, q.shape[3], cache, is_neox, **options, backend="triton")
        assert_same_bits(tuple(x.detach() for x in states), expected)


def test_norm(draws, device):
    q, k, rotated = random_heads(draws, device)
    interleaved = draws.form(False, True)
    tables = random_tables(draws, q, rotated // 2 if interleaved else rotated)
    leaves = q, k, *draws.relaid(*torch.randn(2, q.shape[3], device=device).to(q.dtype))
    grad = torch.randn_like(torch.cat((q, k), 2))
    actual = train_step(rms_norm_rotary, leaves, tables, grad, complex_mode=interleaved, backend="triton")
    exact = ([x.double() for x in group] for group in (leaves, tables))
    expected = train_step(reference.rms_norm_rotary, *exact, grad, complex_mode=interleaved)
    for got, wanted in zip(actual, expected, strict=True):
        assert_close(got, wanted)
