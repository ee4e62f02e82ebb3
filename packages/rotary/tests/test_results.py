"""The rotation equals eager PyTorch bit for bit, in every form."""

import pytest
import torch

from kernel_shared import assert_close
from kernel_shared.testing import assert_same_bits, output_and_grads, scrambled, spread_out
from rotary import apply_rotary_pos_emb, reference
from rotary._norm import tuning as norm_tuning
from rotary._rotate import tuning

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def random_inputs(device, lead=(7,), heads=(4, 2), size=16, width=16, dtype=torch.float32):
    q, k = (torch.randn(*lead, count, size, device=device).to(dtype) for count in heads)
    cos, sin = torch.randn(2, lead[-1], width, device=device).to(dtype)
    return q, k, cos, sin


def assert_matches_reference(*inputs, **options):
    expected = reference.apply_rotary_pos_emb(*inputs, **options)
    assert_same_bits(apply_rotary_pos_emb(*inputs, **options, backend="triton"), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("k_heads", [8, 4])
@pytest.mark.parametrize("tokens", [19, pytest.param(16384, marks=pytest.mark.gpu)])
@pytest.mark.quick
def test_equals_the_eager_formula(device, backend, dtype, k_heads, tokens):
    q, k, cos, sin = random_inputs(device, (tokens,), (8, k_heads), 128, 128, dtype)
    cos, sin = cos[:, None], sin[:, None]
    expected = [x * cos + rotate_half(x) * sin for x in (q, k)]
    assert_same_bits(apply_rotary_pos_emb(q, k, cos, sin, backend=backend), expected)


def test_complex_mode_is_complex_multiplication(device, backend):
    q, _, cos, sin = random_inputs(device, width=8)
    product = torch.view_as_complex(q.double().unflatten(-1, (8, 2))) * torch.complex(cos, sin)[:, None]
    actual, no_keys = apply_rotary_pos_emb(q, None, cos, sin, complex_mode=True, backend=backend)
    assert_close(actual, torch.view_as_real(product).flatten(-2))
    assert no_keys is None


@pytest.mark.parametrize(
    ("size", "width", "complex_mode", "expected"),
    [
        (4, 4, False, [-3, -4, 1, 2]),
        (4, 2, True, [-2, 1, -4, 3]),
        (8, 4, False, [-3, -4, 1, 2, 5, 6, 7, 8]),
        (7, 2, True, [-2, 1, -4, 3, 5, 6, 7]),
        (3, 0, False, [1, 2, 3]),
    ],
)
def test_quarter_turn(device, backend, size, width, complex_mode, expected):
    x = torch.arange(1.0, size + 1, device=device).view(1, 1, size)
    cos = torch.zeros(1, width, device=device)
    for result in apply_rotary_pos_emb(x, x, cos, cos + 1, complex_mode=complex_mode, backend=backend):
        assert result.flatten().tolist() == expected


@pytest.mark.parametrize("complex_mode", [False, True])
@pytest.mark.parametrize(
    ("size", "rotated", "dtype", "table_dtype"),
    [
        (64, 64, torch.bfloat16, torch.bfloat16),
        (80, 20, torch.float16, torch.float16),
        (256, 64, torch.bfloat16, torch.float32),
        (96, 96, torch.float16, torch.float32),
        (512, 512, torch.float32, torch.float32),
        (2, 2, torch.float32, torch.bfloat16),
    ],
)
def test_outputs_and_gradients(device, size, rotated, dtype, table_dtype, complex_mode):
    q, k, cos, sin = random_inputs(device, (2, 5), (7, 1), size, rotated // 2 if complex_mode else rotated)
    q, k, cos, sin = q.to(dtype), k.to(dtype), cos.to(table_dtype), sin.to(table_dtype)
    grad = torch.randn(2, 5, 8, size, device=device)

    def run(backend):
        def both(q, k):
            return torch.cat(apply_rotary_pos_emb(q, k, cos, sin, complex_mode=complex_mode, backend=backend), -2)

        return output_and_grads(both, (q, k), grad)

    assert_same_bits(run("triton"), run("reference"))


def test_second_derivative(device):
    q, _, cos, sin = random_inputs(device)

    def run(backend):
        leaf = q.clone().requires_grad_()
        loss = apply_rotary_pos_emb(leaf, None, cos, sin, backend=backend)[0].pow(3).sum()
        return torch.autograd.grad(torch.autograd.grad(loss, leaf, create_graph=True)[0].sum(), leaf)[0]

    assert_close(run("triton"), run("reference"))


@pytest.mark.parametrize("shape", [(3, 8), (3, 1, 8), (1, 3, 8), (3, 3, 8), (1, 3, 1, 8), (3, 3, 1, 8)])
@pytest.mark.parametrize("lead", [(3, 3), (2, 3, 3)])
def test_table_shapes(device, backend, shape, lead):
    q = torch.randn(*lead, 3, 8, device=device)
    cos, sin = torch.randn(2, *shape, device=device)
    expected = q * cos.view(-1, 3, 1, 8) + rotate_half(q) * sin.view(-1, 3, 1, 8)
    assert_same_bits(apply_rotary_pos_emb(q, None, cos, sin, backend=backend)[0], expected)


@pytest.mark.parametrize("lead", [(5,), (2, 5), (2, 3, 5)])
def test_any_strides(device, lead):
    assert_matches_reference(*map(scrambled, random_inputs(device, lead, width=8)))


def test_adjacent_heads_with_an_odd_number_of_pairs(device):
    q = torch.randn(19, 64, 5, device=device)[..., :4].transpose(1, 2)
    assert_matches_reference(q, None, *torch.randn(2, 19, 62, device=device))


def test_transposed_and_expanded_views(device):
    q, k, cos, sin = random_inputs(device, (2, 5))
    assert_matches_reference(q.transpose(1, 2).contiguous().transpose(1, 2), k[:1].expand_as(k), cos, sin)


@pytest.mark.parametrize("axis", range(4))
def test_offsets_beyond_int32(device, axis):
    q, k, cos, sin = random_inputs(device, (3, 3), (3, 3), 3, 2, torch.float16)
    expected = reference.apply_rotary_pos_emb(q, k, cos, sin)
    far = spread_out(q, axis)
    assert_same_bits(apply_rotary_pos_emb(far, k, cos, sin, far, backend="triton"), expected)


@pytest.mark.gpu
def test_more_than_2_31_elements(device):
    _, _, cos, sin = random_inputs(device, (2**16 + 1,), (0, 0), 128, 128, torch.bfloat16)
    q = torch.randn(2**16 + 1, 256, 128, device=device, dtype=torch.bfloat16)
    expected, _ = reference.apply_rotary_pos_emb(q[-2:], None, cos[-2:], sin[-2:])
    assert_same_bits(apply_rotary_pos_emb(q, None, cos, sin, q)[0][-2:], expected)


@pytest.mark.gpu
def test_batch_times_heads_above_65535(device):
    assert_matches_reference(*random_inputs(device, (2048, 1), (32, 32)))


@pytest.mark.parametrize(("lead", "heads"), [((0,), (4, 2)), ((0, 3), (4, 2)), ((3,), (4, 0)), ((3,), (0, 2))])
def test_empty(device, lead, heads):
    assert_matches_reference(*random_inputs(device, lead, heads))


@pytest.mark.parametrize("tiles", sorted({*tuning.HOPPER.values(), norm_tuning.HOPPER, tuning.PORTABLE}))
def test_every_tile_row(device, monkeypatch, tiles):
    monkeypatch.setattr(tuning, "select_tiles", lambda *_: tiles)
    assert_matches_reference(*random_inputs(device, (37,), (16, 8), 64, 64, torch.bfloat16))
