"""The quantisers give the reference's bits, and write only the slots that they are given."""

from functools import partial

import pytest
import torch

from fp8_index import fp8_index, quantize, reference, split_packed_cache, write_cache
from kernel_shared import device_info, testing
from kernel_shared.testing import assert_same_bits, scrambled, spread_out

FP8 = torch.float8_e4m3fn


@pytest.fixture(params=["e4m3", "bytes"])
def encoder(request, device, monkeypatch):
    """Runs a test as the device would, and then as a GPU without FP8 would."""
    if request.param == "bytes":
        ampere = device_info(device)._replace(vendor="nvidia", capability=(8, 0))
        testing.pretend_device(ampere, monkeypatch)


def assert_quantized(result, x, ue8m0=False):
    values, scales = reference.quantize(x, ue8m0=ue8m0)
    assert result[0].dtype == FP8
    assert_same_bits((result[0].float(), result[1]), (values.float(), scales))


def packed_cache(device, pages=3):
    return torch.randint(100, (pages, 16, 1, 36), dtype=torch.uint8, device=device)


def after_writing(cache, k, slots, ue8m0=False):
    """What a packed cache should hold, byte by byte."""
    expected = cache.clone()
    values, scales = reference.quantize(k, ue8m0=ue8m0)
    for token, slot in enumerate(slots.tolist()):
        if 0 <= slot < len(cache) * 16:
            page, place = expected[slot // 16].view(-1), slot % 16
            page[place * 32 :][:32] = values[token].view(torch.uint8)
            page[16 * 32 + place * 4 :][:4] = scales[token, None].view(torch.uint8)
    return expected


def test_known_values(device, backend):
    x = torch.tensor([[896.0, -3.0, 34.0], [0.0, 0.0, 0.0], [897.0, 2.0, -76.0]], device=device)
    values, scales = quantize(x, backend=backend)
    assert values[:2].tolist() == [[448, -1.5, 16], [0, 0, 0]]
    assert scales.tolist() == pytest.approx([2, 1e-4 / 448, 897 / 448], rel=1e-6, abs=0)
    values, scales = quantize(x, ue8m0=True, backend=backend)
    assert values[2].tolist() == [224, 0.5, -20]
    assert scales.tolist() == [2, 2**-22, 4]


@pytest.mark.parametrize("ue8m0", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_random_rows(device, dtype, ue8m0):
    x = torch.randn(37, 5, 128, device=device) * torch.logspace(-7, 3, 37, device=device)[:, None, None]
    assert_quantized(quantize(x.to(dtype), ue8m0=ue8m0, backend="triton"), x.to(dtype), ue8m0)


def test_rounding_around_every_value_and_midpoint(device, encoder):
    grid = torch.arange(127, device=device).to(torch.uint8).view(FP8).float()
    points = torch.cat([grid, (grid[1:] + grid[:-1]) / 2])
    points = torch.cat([points, points.nextafter(grid[0]), points.nextafter(grid[-1])])
    x = torch.stack([points, -points])
    assert_quantized(quantize(x, backend="triton"), x)


@pytest.mark.parametrize("ue8m0", [False, True])
def test_non_finite_values_stay_in_their_rows(device, encoder, ue8m0):
    x = torch.randn(4, 128, device=device)
    x[0, 3], x[1, 9], x[2, 0] = torch.nan, -torch.inf, 3e38
    result = quantize(x, ue8m0=ue8m0, backend="triton")
    assert_quantized(result, x, ue8m0)
    assert result[1].isfinite().tolist() == [False, False, True, True]


@pytest.mark.parametrize("shape", [(1,), (3, 100), (2, 3, 4, 100), (2, 3, 2, 2, 100), (2, 5000), (0, 100), (3, 0, 100)])
def test_any_shape_and_strides(device, shape):
    x = scrambled(torch.randn(shape, device=device))
    assert_quantized(quantize(x, backend="triton"), x)


def test_sm89_rounds_by_itself(device, monkeypatch):
    """Triton's own conversion rounds twice there."""
    ada = device_info(device)._replace(vendor="nvidia", capability=(8, 9))
    testing.pretend_device(ada, monkeypatch)
    with testing.recorded_preparations() as prepared:
        quantize(torch.ones(1, device=device), backend="triton")
    (launch,) = prepared[0].steps
    assert launch.arguments[launch.kernel.arg_names.index("values")].dtype == torch.uint8


def test_offsets_beyond_int32(device):
    k = spread_out(torch.randn(3, 32, device=device, dtype=torch.float16), 0)
    assert_quantized(quantize(k, backend="triton"), k)
    k_cache, k_s_cache = split_packed_cache(spread_out(packed_cache(device), 0))
    write_cache(k, k_cache, k_s_cache, torch.tensor([0, 16, 32], dtype=torch.int32, device=device), backend="triton")
    assert_quantized((k_cache[:, 0], k_s_cache[:, 0]), k)


@pytest.mark.parametrize("ue8m0", [False, True])
@pytest.mark.parametrize("slots", [[-1, 47, 0, 48, 17, 2**40, -(2**63)], [-1, 48], []])
def test_only_the_named_slots_are_written(device, backend, encoder, slots, ue8m0):
    cache, slots = packed_cache(device), torch.tensor(slots, dtype=torch.int64, device=device)
    k = torch.randn(len(slots), 32, device=device)
    expected = after_writing(cache, k, slots, ue8m0)
    write_cache(k, *split_packed_cache(cache), slots, ue8m0=ue8m0, backend=backend)
    assert_same_bits(cache, expected)


def test_writing_a_whole_packed_cache(device, backend):
    cache, k, slots = packed_cache(device), torch.randn(2, 32, device=device), torch.tensor([33, 2], device=device)
    expected = after_writing(cache, k, slots)
    write_cache(k, cache, None, slots, backend=backend)
    assert_same_bits(cache, expected)


def test_writing_with_any_strides(device):
    k, slots = torch.randn(80, 32, device=device), torch.randperm(80, device=device)
    k_cache, k_s_cache = (scrambled(x) for x in split_packed_cache(packed_cache(device, 5)))
    write_cache(scrambled(k), k_cache, k_s_cache, scrambled(slots), backend="triton")
    assert_quantized((k_cache.float().flatten(0, 1)[slots].to(FP8), k_s_cache.flatten()[slots]), k)


def test_an_empty_pool(device, backend):
    k_cache, k_s_cache = split_packed_cache(packed_cache(device, 0))
    write_cache(torch.ones(2, 32, device=device), k_cache, k_s_cache, torch.arange(2, device=device), backend=backend)
    assert (k_cache.shape, k_s_cache.shape) == ((0, 16, 32), (0, 16))


def test_scores_from_written_keys_are_close_to_the_unquantised_ones(device):
    q, k, weights = (torch.randn(shape, device=device) for shape in ((1, 16, 32), (48, 32), (1, 16)))
    caches, index = split_packed_cache(packed_cache(device)), partial(torch.tensor, device=device)
    write_cache(k, *caches, torch.arange(48, device=device))
    values, scales = quantize(q)
    scores = fp8_index(values, weights * scales, *caches, index([0, 1]), index([48]), index([[0, 1, 2]]))
    exact = weights @ (q[0] @ k.T).relu()
    assert (scores - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("k", lambda k: k.to(FP8), TypeError, "k must have dtype .* got torch.float8_e4m3fn"),
        ("k", lambda k: k[:, :8], ValueError, r"k_cache must have shape .*8\], got \[3, 16, 32\]"),
        ("k_cache", lambda k: k.view(torch.uint8), TypeError, "k_cache must have dtype .* got torch.uint8"),
        ("k_s_cache", lambda k_s: k_s[:2], ValueError, r"k_s_cache must have shape .* got \[2, 16\]"),
        ("k_s_cache", lambda k_s: k_s[:1].expand(3, 16), ValueError, "k_s_cache must not be expanded"),
        ("slot_mapping", lambda slots: slots[:1], ValueError, r"slot_mapping must have shape .* got \[1\]"),
        ("slot_mapping", lambda slots: slots.to("meta"), ValueError, "slot_mapping must be on .* got meta"),
        ("ue8m0", lambda _: "yes", TypeError, "ue8m0 must be a bool, got str"),
    ],
)
def test_bad_writes(device, backend, name, change, error, message):
    k_cache, k_s_cache = split_packed_cache(packed_cache(device))
    arguments = {"k": torch.ones(2, 32, device=device), "k_cache": k_cache, "k_s_cache": k_s_cache}
    arguments |= {"slot_mapping": torch.arange(2, device=device), "ue8m0": False}
    with pytest.raises(error, match=message):
        write_cache(**arguments | {name: change(arguments[name])}, backend=backend)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((), r"D at least 1, got \[\]"), ((2, 0), r"got \[2, 0\]"), ((16385,), "at most 16384, got 16385")],
)
def test_bad_rows(device, shape, message):
    with pytest.raises(ValueError, match=message):
        quantize(torch.ones(shape, device=device), backend="triton")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda cache: cache[:, :, 0], r"cache must have shape .* got \[3, 16, 36\]"),
        (lambda cache: cache[..., :35], "last axis of D . 4, .* got 35"),
        (lambda cache: cache[:, ::2], r"contiguous pages .* got strides \[576, 72, 36, 1\]"),
        (lambda cache: cache.view(-1)[1:577].view(1, 16, 1, 36), "multiples of 4 bytes, .* offset 1"),
    ],
)
def test_bad_packed_caches(device, change, message):
    with pytest.raises(ValueError, match=message):
        split_packed_cache(change(packed_cache(device)))


@pytest.mark.parametrize("packed", [False, True])
def test_compile_with_dynamic_shapes(device, packed):
    def step(k, cache, slots):
        write_cache(k, *cache, slots)
        return quantize(k)

    compiled, cache = testing.compiled(step), packed_cache(device)
    caches = (cache, None) if packed else [x.clone() for x in split_packed_cache(cache)]
    for tokens, stance in ((5, "default"), (9, "fail_on_recompile")):
        k, slots = torch.randn(tokens, 32, device=device), torch.randperm(48, device=device)[:tokens].clone()
        expected = after_writing(cache, k, slots)
        with torch.compiler.set_stance(stance):
            assert_quantized(compiled(k, caches, slots), k)
        if not packed:
            for view, written in zip(split_packed_cache(cache), caches, strict=True):
                view.copy_(written)
        assert_same_bits(cache, expected)


@pytest.mark.gpu
@pytest.mark.quick
def test_a_graph_sees_new_keys_and_slots(device):
    cache, k, slots = packed_cache(device), torch.zeros(5, 32, device=device), torch.full((5,), -1, device=device)
    graph, _ = testing.captured(partial(write_cache, k, *split_packed_cache(cache), slots))
    expected = after_writing(cache, k.normal_(), slots.copy_(torch.tensor([3, -1, 40, 7, 16])))
    graph.replay()
    assert_same_bits(cache, expected)
