"""`topk` chooses exactly what a stable sort does, whatever the scores and however a row is cut up."""

from functools import partial

import pytest
import torch

import fp8_index as package
from fp8_index import reference, topk
from fp8_index._topk import launch_filter, ops, tuning
from fp8_index._topk.kernels import filtered_topk
from kernel_shared import device_info, testing
from kernel_shared.testing import assert_same_bits, scrambled, spread_out

INF, NAN = torch.inf, torch.nan
TILE_ROWS = {name: row for name, row in vars(tuning).items() if isinstance(row, tuning.Tiles)}


def drawn_from(*values):
    return lambda *shape: torch.tensor(values)[torch.randint(len(values), shape)]


def sprinkled(value, share):
    return lambda *shape: torch.randn(shape).where(torch.rand(shape) > share, value)


def any_bits(low, high):
    return lambda *shape: torch.randint(low, high, shape).int().view(torch.float32)


SCORES = {
    "normal": torch.randn,
    "negative": lambda *shape: -1e30 * torch.rand(shape),
    "clustered": lambda *shape: 1 + torch.rand(shape).argsort(1) * 2.0**-23,
    "clustered with outliers": lambda *shape: (
        (7 + torch.rand(shape) * 1e-5) * drawn_from(*[1.0] * 98, 1e30, -1e30)(*shape)
    ),
    "equal": lambda *shape: torch.full(shape, -3.0),
    "rounded": lambda *shape: torch.randn(shape).bfloat16().float(),
    "zeros": drawn_from(0.0, -0.0, -1.0),
    "subnormal": lambda *shape: any_bits(0, 300)(*shape) * drawn_from(1.0, -1.0)(*shape),
    "extremes": drawn_from(INF, 3.4028235e38, *[-3.4028235e38, -INF, NAN] * 20),
    "many inf": sprinkled(INF, 0.3),
    "some NaN": sprinkled(NAN, 0.3),
    "nearly all NaN": sprinkled(-NAN, 0.999),
    "nearly all -inf": sprinkled(-INF, 0.99),
    "nothing eligible": drawn_from(NAN, -INF),
    "any bits": any_bits(-(2**31), 2**31),
    "ascending": lambda *shape: torch.randn(shape).sort().values,
}


def assert_exact(scores, k, lengths=None):
    result = topk(scores, k, lengths, backend="triton")
    assert_same_bits(result, reference.topk(scores, k, lengths))
    return result


@pytest.fixture
def small_tiles(monkeypatch):
    """Rows above 1024 are filtered, or streamed if k is above 256."""
    row = tuning.Filter(2, 512, filter_warps=1, samples=256, sample_run=2, capacity=512, warps=1)
    monkeypatch.setattr(
        tuning, "select_row", lambda _, __, width, k: tuning.TINY if width <= 1024 else row if k <= 256 else None
    )


@pytest.fixture(params=[1, 3], ids=["one program", "segments"])
def small_filter(request, monkeypatch):
    """Rows above 1024 are filtered. Call this to change the filter's fields."""
    row = tuning.Filter(request.param, 1024, filter_warps=1, samples=512, sample_run=4, capacity=1024, warps=2)

    def use(**changes):
        monkeypatch.setattr(tuning, "select_row", lambda *_: row._replace(**changes))

    use()
    return use


@pytest.mark.parametrize("kind", SCORES)
def test_the_reference_is_a_stable_sort(device, kind):
    scores, lengths, k = SCORES[kind](3, 300), [300, 170, 20], 40
    expected = []
    for row, length in zip(scores.tolist(), lengths, strict=True):
        best = sorted((n for n in range(length) if row[n] > -INF), key=lambda n, row=row: -row[n])[:k]
        expected.append(sorted(best) + [-1] * (k - len(best)))
    assert reference.topk(scores.to(device), k, torch.tensor(lengths, device=device)).tolist() == expected


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize(
    ("width", "k"), [(1000, 100), (1100, 250), (1500, 300)], ids=["one tile", "filtered", "streamed"]
)
def test_hard_scores(device, small_tiles, kind, width, k):
    assert_exact(SCORES[kind](1, width).to(device), k)


@pytest.mark.parametrize("kind", SCORES)
def test_hard_scores_through_a_filter(device, small_filter, kind):
    assert_exact(SCORES[kind](1, 2500).to(device), 200)


@pytest.mark.parametrize("kind", ["normal", "zeros", "ascending", "some NaN"])
@pytest.mark.parametrize("margin", [-11.0, 14.0, 99.0], ids=["too few", "too many", "all"])
def test_a_bad_bound(device, small_filter, kind, margin):
    small_filter(margin=margin)
    assert_exact(SCORES[kind](1, 3000).to(device), 300)


def test_a_segment_overflows(device, small_filter, monkeypatch):
    monkeypatch.setattr(launch_filter, "_room", lambda *_: 128)
    assert_exact(torch.cat([SCORES[kind](1, 2500) for kind in ("normal", "ascending")]).to(device), 300)


@pytest.mark.parametrize("k", [1, 129, 512])
def test_any_lengths_through_a_filter(device, small_filter, k):
    lengths = torch.tensor([2**40, 0, 1, k, k + 1, 1024, 1025, 1539, -1], device=device)
    assert_exact(torch.arange(2048.0, device=device).expand(9, -1), k, lengths)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_any_strides_through_a_filter(device, small_filter, dtype):
    scores, lengths = torch.randn(2, 1501, device=device).to(dtype), torch.tensor([1501, 1300], device=device)
    buffer = torch.full((50, 2, 3), -7, dtype=torch.int32, device=device)
    topk(scrambled(scores), 50, scrambled(lengths), out=buffer[..., 1].T, backend="triton")
    assert_same_bits(buffer[..., 1].T, reference.topk(scores, 50, lengths))
    assert (buffer[..., ::2] == -7).all()


@pytest.mark.parametrize("kind", ["normal", "clustered", "equal", "rounded", "zeros", "ascending", "nearly all -inf"])
def test_a_filter_leaves_one_tile(device, small_filter, monkeypatch, kind):
    """A bad bound changes no result, so count the searches."""
    if device.type != "cpu":
        pytest.skip("only the interpreter calls a replaced function")
    choose, searches = filtered_topk._choose, []
    monkeypatch.setattr(filtered_topk, "_choose", lambda *arguments: searches.append(1) or choose(*arguments))
    assert_exact(SCORES[kind](1, 4000), 200)
    assert len(searches) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [3, 900])
@pytest.mark.parametrize("margin", [-8.0, 16.0], ids=["too few", "too many"])
def test_a_bad_bound_at_full_size(device, monkeypatch, rows, margin):
    select = tuning.select_row
    monkeypatch.setattr(tuning, "select_row", lambda *sizes: select(*sizes)._replace(margin=margin))
    assert_exact(torch.randn(rows, 32768, device=device).bfloat16().float(), 2048)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "width", "k"),
    [
        (300, 8192, 2048),
        (64, 32768, 2048),
        (900, 32768, 2048),
        (1, 131072, 2048),
        (1, 1 << 20, 2048),
        (7, 99_999, 777),
        (200, 131072, 2048),
        (2, 40_000, 4096),
        (3, 70_000, 8192),
        (150, 20_000, 5000),
        (3, 70_000, 20_000),
    ],
)
@pytest.mark.reruns
def test_hard_scores_at_full_size(device, rows, width, k):
    for make in SCORES.values():
        with device:
            scores, lengths = make(rows, width), torch.randint(width + 1, (rows,), dtype=torch.int32)
        assert_exact(scores, k, lengths)
        result = assert_exact(scores, k, torch.full_like(lengths, width))
        for _ in range(20):  # A race would show as a difference.
            assert torch.equal(topk(scores, k, torch.full_like(lengths, width)), result)


@pytest.mark.parametrize("name", TILE_ROWS)
def test_every_tile_row_at_every_size(device, name):
    tiles = TILE_ROWS[name]
    sizes = [tiles.columns >> halving for halving in range(tiles.halvings + 1)]
    lengths = torch.tensor([*sizes, *[size // 2 + 1 for size in sizes]], dtype=torch.int32, device=device)
    k = 9000 if tiles is tuning.LARGEST else 64
    assert tuning.select_row(device_info(device), len(lengths), tiles.columns, k) is tiles
    assert_exact(torch.randn(len(lengths), tiles.columns, device=device).mul(100).round(), k, lengths)


def test_bisection_alone_is_exact(device, monkeypatch):
    monkeypatch.setattr(tuning, "TINY", tuning.TINY._replace(guesses=0))
    assert_exact(torch.cat([make(1, 1000) for make in SCORES.values()]).to(device), 100)


def test_a_cluster_one_step_apart(device, backend):
    order = torch.randperm(32768, device=device)
    chosen = topk((1 + order * 2.0**-23)[None], 2048, backend=backend)[0]
    assert order[chosen].sort().values.tolist() == list(range(30720, 32768))


def test_nan_is_never_chosen(device, backend):
    scores = torch.full((1, 4096), NAN, device=device)
    scores[0, 5::410] = -1.0
    assert topk(scores, 2048, backend=backend).tolist() == [[*range(5, 4096, 410)] + [-1] * 2038]


@pytest.mark.parametrize(("width", "k"), [(1, 1), (33, 1), (33, 32), (33, 33), (33, 700), (1025, 1), (4201, 255)])
def test_sizes(device, small_tiles, width, k):
    assert_exact(torch.randn(1, width, device=device).round(decimals=1), k)


@pytest.mark.parametrize("k", [50, 300])
def test_any_lengths(device, small_tiles, k):
    lengths = torch.tensor([0, 1, k, k + 1, 1024, 1025, 2**40, -1, -(2**63)], device=device)
    assert_exact(torch.arange(2048.0, device=device).expand(9, -1), k, lengths)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(device, small_tiles, dtype):
    assert_exact(SCORES["some NaN"](2, 2000).to(device, dtype), 100)


@pytest.mark.parametrize(("width", "k"), [(900, 50), (1100, 50), (1100, 300)])
def test_any_strides(device, small_tiles, width, k):
    scores, lengths = torch.randn(2, width, device=device), torch.tensor([width, 700], device=device)
    buffer = torch.full((k, 2, 3), -7, dtype=torch.int32, device=device)
    out, strided = buffer[..., 1].T, scrambled(scores)
    assert topk(strided, k, scrambled(lengths), out=out, backend="triton") is out
    assert_same_bits((out, strided), (reference.topk(scores, k, lengths), scores))
    assert (buffer[..., ::2] == -7).all()


def test_misaligned_rows(device):
    assert_exact(torch.randn(3, 904, device=device)[:, 1:901], 50)


def test_out_may_lie_over_the_inputs(device, backend):
    buffer = torch.randn(4, 64, device=device)
    expected = reference.topk(buffer[:3], 20)
    assert_same_bits(topk(buffer[:3], 20, out=buffer[1:, :20].view(torch.int32), backend=backend), expected)


@pytest.mark.parametrize(("shape", "axis", "stride"), [((3, 100), 0, 2**30), ((2, 9), 1, 2**28)])
def test_offsets_beyond_int32(device, shape, axis, stride):
    assert_exact(spread_out(torch.randn(shape, device=device, dtype=torch.float16), axis, stride), 5)


@pytest.mark.gpu
def test_more_than_65535_rows(device):
    assert_exact(torch.randn(70_000, 100, device=device), 10)


@pytest.mark.parametrize(("rows", "width", "k"), [(0, 8, 3), (2, 0, 3), (2, 8, 0)])
def test_no_work(device, backend, rows, width, k):
    result = topk(torch.ones(rows, width, device=device), k, backend=backend)
    assert_same_bits(result, torch.full((rows, k), -1, dtype=torch.int32, device=device))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"scores": torch.ones(9)}, ValueError, r"scores must have shape .* got \[9\]"),
        ({"scores": torch.ones(2, 9).int()}, TypeError, "scores must have dtype .* got torch.int32"),
        ({"k": -1}, ValueError, "k must be at least 0, got -1"),
        ({"k": 2.0}, TypeError, "k must be an int, got float"),
        ({"lengths": torch.ones(2)}, TypeError, "lengths must have dtype .* got torch.float32"),
        ({"lengths": torch.ones(3).int()}, ValueError, r"lengths must have shape .*\[2\], got \[3\]"),
        ({"out": torch.ones(2, 4).long()}, TypeError, "out must have dtype torch.int32, got torch.int64"),
        ({"out": torch.ones(2, 5).int()}, ValueError, r"out must have shape .*\[2, 4\], got \[2, 5\]"),
    ],
)
def test_bad_arguments(device, backend, change, error, message):
    arguments = {"scores": torch.ones(2, 9), "k": 4} | change
    with pytest.raises(error, match=message):
        topk(**{name: x.to(device) if torch.is_tensor(x) else x for name, x in arguments.items()}, backend=backend)


def test_kernel_limits_and_expanded_out(device):
    scores = torch.ones(2, 1, device=device)
    with pytest.raises(TypeError, match=r"scores must have dtype .* got torch\.float64"):
        topk(scores.double(), 1, backend="triton")
    with pytest.raises(ValueError, match="the width of scores must be at most 1073741824"):
        topk(scores.expand(2, 2**31), 1, backend="triton")
    with pytest.raises(ValueError, match="out must not be expanded"):
        topk(scores, 4, out=scores.int().expand(2, 4))


def test_compile_with_dynamic_shapes(device):
    compiled = testing.compiled(topk)
    for rows, width, k, stance in ((3, 200, 20, "default"), (5, 400, 31, "fail_on_recompile")):
        scores, lengths = torch.randn(rows, width, device=device), torch.randint(width, (rows,), device=device).int()
        out = lengths.new_empty(rows, k)
        with torch.compiler.set_stance(stance):
            compiled(scores, k, lengths, out=out)
        assert_same_bits(out, reference.topk(scores, k, lengths))


def test_opcheck(device):
    results = torch.library.opcheck(ops.TOPK.op, (torch.randn(2, 40, device=device), 5, None))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_side_stream(device):
    scores = torch.randn(2, 131072, device=device)
    assert_same_bits(testing.on_side_stream(partial(topk, k=2048), scores), reference.topk(scores, 2048))


@pytest.mark.gpu
def test_new_sizes_compile_only_a_few_variants(device, tmp_path):
    fresh = testing.vendored(package, tmp_path)
    with testing.recorded_compiles() as compiles:
        for width in range(1, 301):
            fresh.topk(torch.randn(1 + width % 17, width, device=device), 1 + width % 40)
    assert 1 <= len(compiles) <= 2
