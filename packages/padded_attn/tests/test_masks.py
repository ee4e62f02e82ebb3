"""Which keys a query sees."""

import pytest
import torch

from kernel_shared import assert_close
from kernel_shared.testing import assert_same_bits, output_and_grads
from padded_attn import padded_attention, reference
from padded_attn._attention import tuning

PATTERNS = {
    "right": [(0, 200)],
    "left": [(135, 400)],
    "text, padding, image": [(0, 20), (256, 400)],
    "tile boundaries": [(128, 256)],
    "one token": [(399, 400)],
    "all real": [(0, 400)],
    "none real": [],
}


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_one_mask_for_queries_and_keys(make_inputs, make_mask, check, monkeypatch, launched, pattern, listed, causal):
    monkeypatch.setattr(tuning, "LONGEST_UNLISTED", 0 if listed else 400)
    mask = make_mask(400, PATTERNS[pattern])
    check(make_inputs(1, 400, (1, 1), dtype=torch.bfloat16), mask, query_mask=mask, causal=causal, atol=1e-5)
    assert ("tile_lists_kernel" in launched) == listed


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("masked", ["keys", "queries", "both", "neither"])
@pytest.mark.parametrize(("queries", "keys"), [(140, 400), (400, 140)])
def test_unequal_lengths(device, make_inputs, check, monkeypatch, queries, keys, masked, causal):
    monkeypatch.setattr(tuning, "LONGEST_UNLISTED", 0)
    key_mask, query_mask = (torch.rand(1, length, device=device) > 0.3 for length in (keys, queries))
    key_mask[:, :70] = query_mask[:, -70:] = False
    key_mask[:, 128:384] = query_mask[:, 128:256] = True
    check(
        make_inputs(1, keys, queries=queries),
        key_mask if masked in ("keys", "both") else None,
        query_mask=query_mask if masked in ("queries", "both") else None,
        causal=causal,
    )


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("masked", [False, True])
def test_whole_tiles_alone(make_inputs, make_mask, check, size, masked):
    mask = make_mask(384, [(128, 384)]) if masked else None
    check(make_inputs(1, 384, (1, 1), (size, size), torch.bfloat16), mask, query_mask=mask)


@pytest.mark.usefixtures("kernels")
def test_each_row_of_a_batch_has_its_own_mask(make_inputs, make_mask, check):
    mask = make_mask(300, [(0, 300)], [], [(0, 3), (128, 290)])
    check(make_inputs(3, 300, (2, 2)), mask, query_mask=mask)


@pytest.mark.usefixtures("kernels")
def test_an_unlisted_mask_longer_than_one_step_of_its_scan(make_inputs, make_mask, check, launched):
    check(make_inputs(2, 1100, (1, 1), queries=3), make_mask(1100, [(1030, 1090)], [(250, 1024), (1025, 1100)]))
    assert "tile_lists_kernel" not in launched


def test_a_mask_longer_than_one_step_of_its_listing(make_inputs, make_mask, check):
    check(make_inputs(1, 16500, (1, 1), queries=2), make_mask(16500, [(5, 200), (8100, 8330), (16380, 16500)]))


@pytest.mark.parametrize("keys", [1, 84, 400])
def test_one_query_after_left_padding(make_inputs, make_mask, check, keys):
    mask = make_mask(keys, [(keys // 2, keys)], [(0, keys)], [])
    check(make_inputs(3, keys, (6, 2), queries=1), mask, causal=True, atol=1e-5)


@pytest.mark.parametrize("hidden", [100, torch.nan])
def test_a_mask_is_not_a_length(device, backend, hidden):
    v = torch.tensor([1.0, hidden, 3, hidden], device=device).view(1, 4, 1, 1)
    mask = torch.tensor([[1, 0, 1, 0]], device=device)
    assert padded_attention(torch.zeros_like(v), v * 0, v, mask, backend=backend).flatten().tolist() == [2] * 4


def test_the_key_mask_hides_no_query(make_inputs, make_mask, backend):
    q, k, v = make_inputs(keys=40)
    out = padded_attention(q, k, v, make_mask(40, [(0, 25)]), backend=backend)
    assert_close(out, reference.padded_attention(q.double(), k[:, :25].double(), v[:, :25].double()))


def test_a_query_that_sees_no_key(device, backend):
    v = torch.tensor([9.0, 9, 1, 3], device=device).view(1, 4, 1, 1)
    mask = torch.tensor([[0, 0, 1, 1]], device=device)
    out, *grads = output_and_grads(
        lambda *x: padded_attention(*x, mask, causal=True, backend=backend), (v * 0, v * 0, v), torch.ones_like(v)
    )
    assert out.flatten().tolist() == [0, 0, 1, 2]
    assert [grad.flatten().tolist() for grad in grads] == [[0] * 4, [0] * 4, [0, 0, 1.5, 0.5]]


@pytest.mark.usefixtures("kernels")
def test_nan_in_queries_that_see_no_key(make_inputs, make_mask):
    inputs, mask = make_inputs(1, 300, (1, 1)), make_mask(300, [(150, 300)])

    def results():
        return output_and_grads(lambda *x: padded_attention(*x, mask, causal=True), inputs, inputs[0])

    clean = results()
    for tensor in inputs:
        tensor[:, :150] = torch.nan
    assert_same_bits(results(), clean)


@pytest.mark.parametrize("form", ["int64", "uint8", "4-D", "strided", "expanded"])
def test_forms_of_a_mask(make_inputs, make_mask, form):
    inputs, mask = make_inputs(2, 200, (1, 1)), make_mask(200, *[[(3, 140)]] * 2)
    other = {
        "int64": mask * 2**32,
        "uint8": mask.to(torch.uint8) * 255,
        "4-D": mask[:, None, None],
        "strided": mask.T.contiguous().T,
        "expanded": mask[:1].expand(2, -1),
    }[form]
    actual = padded_attention(*inputs, other, query_mask=mask if form == "4-D" else other)
    assert_same_bits(actual, padded_attention(*inputs, mask, query_mask=mask))
