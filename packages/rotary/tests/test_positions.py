"""`rotary_embedding` rotates in place, by the cache's row at each position."""

import pytest
import torch

from kernel_shared import testing
from kernel_shared.testing import assert_same_bits, output_and_grads, scrambled, spread_out
from rotary import rotary_embedding


def by_formula(x, positions, cache, is_neox=True, size=32, offset=0):
    heads = x.reshape(*positions.shape, -1, size).clone()
    width = cache.shape[1]
    cos, sin = cache[positions].unsqueeze(-2).chunk(2, -1)
    first, second = (
        (slice(width // 2), slice(width // 2, width)) if is_neox else (slice(0, width, 2), slice(1, width, 2))
    )
    turning = heads[..., offset:]
    a, b = turning[..., first], turning[..., second]
    turning[..., first], turning[..., second] = a * cos - b * sin, b * cos + a * sin
    return heads.view(x.shape)


def random_inputs(device, lead=(9,), width=32, dtype=torch.bfloat16):
    positions = torch.randint(50, lead, device=device)
    return (
        positions,
        torch.randn(*lead, 8 * 32, device=device).to(dtype),
        torch.randn(50, width, device=device).to(dtype),
    )


def rotate_fused(positions, qkv, cache, **options):
    rotary_embedding(positions, qkv[..., :128], qkv[..., 128:192], 32, cache, **options)
    return qkv


def expected_fused(positions, qkv, cache, is_neox=True, offset=0):
    return torch.cat((by_formula(qkv[..., :192], positions, cache, is_neox, offset=offset), qkv[..., 192:]), -1)


@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize(
    ("lead", "width", "dtype", "cache_dtype"),
    [((9,), 32, torch.bfloat16, torch.bfloat16), ((2, 5), 12, torch.float16, torch.float32)],
)
def test_slices_of_a_fused_projection(device, backend, is_neox, lead, width, dtype, cache_dtype):
    for _ in range(2):
        positions, qkv, cache = random_inputs(device, lead, width, cache_dtype)
        qkv = qkv.to(dtype)
        expected = expected_fused(positions, qkv, cache, is_neox)
        assert_same_bits(rotate_fused(positions, qkv, cache, is_neox=is_neox, backend=backend), expected)


def turned_back(cache):
    cos, sin = cache.chunk(2, 1)
    return torch.cat((cos, -sin), 1)


@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize(("offset", "inverse"), [(20, False), (0, True), (7, True)])
def test_an_offset_and_the_inverse(device, backend, is_neox, offset, inverse):
    positions, qkv, cache = random_inputs(device, width=12, dtype=torch.float32)
    grad, (ahead, back) = torch.randn_like(qkv), (cache, turned_back(cache))[:: -1 if inverse else 1]
    expected = [expected_fused(positions, x, table, is_neox, offset) for x, table in ((qkv, ahead), (grad, back))]
    options = {"is_neox": is_neox, "rope_dim_offset": offset, "inverse": inverse, "backend": backend}
    actual = output_and_grads(lambda x: rotate_fused(positions, x.clone(), cache, **options), [qkv], grad)
    assert_same_bits(actual, expected)
    assert_same_bits(rotate_fused(positions, qkv, cache, **options), expected[0])


def test_compile_keeps_the_offset_and_the_inverse(device):
    positions, qkv, cache = random_inputs(device, width=12)
    expected = expected_fused(positions, qkv, turned_back(cache), offset=20)
    testing.compiled(lambda *tensors: rotate_fused(*tensors, rope_dim_offset=20, inverse=True))(positions, qkv, cache)
    assert_same_bits(qkv, expected)


def test_any_strides_without_keys(device, backend):
    positions, query, cache = random_inputs(device, dtype=torch.float32)
    expected = by_formula(query, positions, cache).view(9, 8, 32)
    query = scrambled(query.view(9, 8, 32))
    rotary_embedding(scrambled(positions.int()), query, None, 32, scrambled(cache), backend=backend)
    assert_same_bits(query, expected)


@pytest.mark.parametrize("through_operator", [False, True])
def test_keys_that_move_onto_the_queries(device, through_operator):
    positions, qkv, cache = random_inputs(device)
    for start in (4, 2, 4):
        actual, expected = qkv.view(9, 8, 32).repeat(2, 1, 1, 1)
        rotary_embedding(positions, expected[:, :4], expected[:, start : start + 4], 32, cache, backend="reference")
        query, key = actual[:, :4], actual[:, start : start + 4]
        if through_operator:
            torch.ops.rotary.rotate_in_place(query, key, cache[None], positions[None], False)
        else:
            rotary_embedding(positions, query, key, 32, cache)
        assert_same_bits(actual, expected)


def test_positions_outside_the_cache(device, backend):
    _, qkv, cache = random_inputs(device, (5,))
    positions = torch.tensor([-1, 50, 2**32 + 3, -(2**63), 49], device=device)
    qkv[0, 0] = torch.inf
    expected = torch.cat((qkv[:4], expected_fused(positions[4:], qkv[4:], cache)))
    assert_same_bits(rotate_fused(positions, qkv, cache, backend=backend), expected)


def test_a_cache_beyond_int32(device):
    positions, qkv, cache = random_inputs(device)
    positions = torch.arange(9, device=device, dtype=torch.int32) % 3
    expected = expected_fused(positions, qkv, cache)
    assert_same_bits(rotate_fused(positions, qkv, spread_out(cache[:3], 0)), expected)


@pytest.mark.parametrize(("tokens", "rows"), [(0, 50), (9, 0)])
def test_empty(device, backend, tokens, rows):
    positions, qkv, cache = random_inputs(device, (tokens,))
    assert_same_bits(rotate_fused(positions, qkv.clone(), cache[:rows], backend=backend), qkv)


def test_gradient(device, backend):
    positions, qkv, cache = random_inputs(device, dtype=torch.float32)
    grad = torch.randn_like(qkv)
    actual = output_and_grads(lambda x: rotate_fused(positions, x.clone(), cache, backend=backend), [qkv], grad)
    inverse = turned_back(cache)
    assert_same_bits(actual, [expected_fused(positions, qkv, cache), expected_fused(positions, grad, inverse)])


def test_compile_with_dynamic_shapes(device):
    compiled = testing.compiled(rotate_fused)
    for tokens, stance in ((5, "default"), (9, "fail_on_recompile")):
        positions, qkv, cache = random_inputs(device, (tokens,))
        expected = expected_fused(positions, qkv, cache)
        with torch.compiler.set_stance(stance):
            compiled(positions, qkv, cache)
        assert_same_bits(qkv, expected)


@pytest.mark.gpu
@pytest.mark.quick
def test_graph_replay_sees_new_positions(device):
    positions, qkv, cache = random_inputs(device)
    graph, _ = testing.captured(lambda: rotate_fused(positions, qkv, cache))
    expected = expected_fused(positions.random_(50), qkv.normal_(), cache)
    graph.replay()
    assert_same_bits(qkv, expected)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("positions", torch.Tensor.float, TypeError, "positions must have dtype"),
        ("positions", lambda x: x[None, None], ValueError, r"positions must have shape \[T\] or \[B, T\]"),
        ("positions", lambda x: x[:8], ValueError, r"query must have the shape of positions, \[8\]"),
        ("key", lambda x: x[:, :40], ValueError, r"key must have .* head_size = 32, got \[9, 40\]"),
        ("key", lambda x: x[:1].expand(9, -1), ValueError, "key must not be an expanded"),
        ("head_size", lambda _: 0, ValueError, "head_size must be at least 1"),
        ("head_size", lambda _: 16, ValueError, r"at most head_size = 16, got \[50, 32\]"),
        ("cos_sin_cache", lambda x: x[:, :7], ValueError, "even R"),
        ("cos_sin_cache", lambda x: x.requires_grad_(), ValueError, "must not require a gradient"),
        ("is_neox", int, TypeError, "is_neox must be a bool"),
        ("inverse", int, TypeError, "inverse must be a bool"),
        ("rope_dim_offset", float, TypeError, "rope_dim_offset must be an int"),
        ("rope_dim_offset", lambda _: -2, ValueError, "rope_dim_offset must be at least 0"),
        ("rope_dim_offset", lambda _: 2, ValueError, "rope_dim_offset must be at most head_size - R = 32 - 32"),
    ],
)
def test_refusals_even_after_a_good_call(device, name, change, error, message):
    positions, qkv, cache = random_inputs(device)
    arguments = {"positions": positions, "query": qkv[:, :128], "key": qkv[:, 128:192]}
    arguments |= {"head_size": 32, "cos_sin_cache": cache, "is_neox": True, "rope_dim_offset": 0, "inverse": False}
    rotary_embedding(**arguments)
    with pytest.raises(error, match=message):
        rotary_embedding(**arguments | {name: change(arguments[name])})
