"""The benchmark of public models' shapes: its list, its draws, and that SDPA is given the same problem as we are."""

import importlib
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from kernel_shared.measure import RefusedError
from padded_attn import reference

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    bench_shapes, model_shapes = map(importlib.import_module, ("bench_shapes", "model_shapes"))

SHAPES, draw = model_shapes.SHAPES, model_shapes.draw


def tiny(shape):
    """The same kind of call, small, and in float32 so that rounding hides nothing."""
    key_heads = min(shape.key_heads, 2)
    return shape._replace(
        name="tiny",
        batch=3,
        queries=13 if shape.queries == shape.keys else 17 if shape.queries > shape.keys else min(shape.queries, 2),
        keys=13,
        heads=key_heads * min(shape.heads // shape.key_heads, 3),
        key_heads=key_heads,
        key_size=8,
        value_size=8 if shape.value_size == shape.key_size else 4,
        dtype=torch.float32,
    )


def test_the_fixed_shapes():
    assert len({str(shape) for shape in SHAPES}) == 48
    assert all(shape.fits() for shape in SHAPES)
    assert sum(shape.padding is not None for shape in SHAPES) == pytest.approx(16, abs=2)


def test_draws_are_new_valid_and_repeatable():
    shapes = draw(0, 500)
    assert draw(0, 10) == shapes[:10] != draw(1, 10)
    assert len({str(shape) for shape in shapes + SHAPES}) == 548
    for shape in shapes:
        assert shape.fits()
        assert shape.heads % shape.key_heads == 0
        assert not shape.causal or shape.queries <= shape.keys


@pytest.mark.parametrize(("padding", "last"), [("right", "11110000"), ("left", "00001111"), ("prompt", "11001111")])
def test_masks(padding, last):
    shape = SHAPES[0]._replace(batch=2, queries=8, keys=8, padding=padding)
    assert ["".join(map(str, row)) for row in shape.key_mask("cpu").int().tolist()] == ["11111111", last]
    assert shape._replace(queries=1).query_mask("cpu") is None


@pytest.mark.parametrize("backend", bench_shapes.BACKENDS.values(), ids=bench_shapes.BACKENDS)
@pytest.mark.filterwarnings("ignore::UserWarning")  # causal_lower_right has no kernel for the CPU.
def test_every_form_of_sdpa_equals_the_reference(backend, monkeypatch):
    monkeypatch.setattr(bench_shapes, "padded_attention", reference.padded_attention)
    for shape in dict.fromkeys(map(tiny, SHAPES + draw(0, 500))):
        torch.manual_seed(0)
        expected = tree_leaves(bench_shapes.ours(shape, "cpu")())
        torch.manual_seed(0)
        actual = bench_shapes.as_ours(shape, bench_shapes.sdpa(shape, backend, "cpu")())
        assert len(actual) == (4 if shape.backward else 1)
        torch.testing.assert_close(actual, expected, msg=lambda message, shape=shape: f"{shape}: {message}")


@pytest.mark.parametrize(("queries", "padding", "is_causal"), [(8, None, True), (8, "right", True), (1, None, False)])
def test_sdpa_gets_no_needless_mask(queries, padding, is_causal):
    shape = SHAPES[0]._replace(queries=queries, keys=8, causal=True, padding=padding)
    for backend in bench_shapes.BACKENDS.values():
        assert bench_shapes.sdpa_mask(shape, backend, "cpu") == {"is_causal": is_causal}


def test_a_backend_without_a_kernel_refuses():
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), pytest.raises(RefusedError):
        bench_shapes.sdpa(tiny(SHAPES[0]), SDPBackend.CUDNN_ATTENTION, "cpu")


def test_only_our_cases_are_precompiled():
    assert [case.contender for case in bench_shapes.cases(SHAPES) if case.precompile] == ["ours"] * 48
