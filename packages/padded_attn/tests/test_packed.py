"""`packed_attention`."""

import itertools
from functools import partial

import pytest
import torch

from kernel_shared import assert_close, testing
from kernel_shared.testing import assert_same_bits, output_and_grads
from padded_attn import packed_attention, reference


@pytest.fixture
def make_packed(make_inputs, device):
    def make(starts_q, starts_k, spare=0, **options):
        inputs = make_inputs(1, starts_k[-1] + spare, queries=starts_q[-1] + spare, **options)
        boundaries = {
            "cu_seqlens_q": torch.tensor(starts_q, device=device, dtype=torch.int32),
            "cu_seqlens_k": torch.tensor(starts_k, device=device).repeat_interleave(2)[::2],
        }
        return [x[0] for x in inputs], boundaries

    return make


# Empty on either side, more queries than keys, fewer, and long enough for whole tiles.
UNEVEN = [3, 3, 8, 8, 48, 49, 330], [5, 9, 9, 9, 20, 100, 420]


@pytest.mark.parametrize("options", [{}, {"causal": True, "softcap": 2.0}, {"window": (6, 2)}], ids=str)
def test_the_reference_attends_to_each_sequence_alone(make_packed, device, options):
    (q, k, v), boundaries = make_packed(*UNEVEN, spare=4, dtype=torch.float64)
    options = options | {"sinks": torch.randn(2, device=device), "return_lse": True}
    out, lse = reference.packed_attention(q, k, v, **boundaries, **options)
    for rows, columns in zip(*(itertools.starmap(slice, itertools.pairwise(x)) for x in UNEVEN), strict=True):
        alone = reference.padded_attention(q[None, rows], k[None, columns], v[None, columns], **options)
        assert_close(out[rows], alone[0][0])
        assert_close(lse[rows], alone[1][0])
    for outside in (slice(3), slice(330, None)):
        assert not out[outside].any() and lse[outside].isneginf().all()


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("names", [(), ("causal", "sinks"), ("window", "softcap", "dropout_p")], ids=str)
def test_uneven_sequences(make_packed, make_options, check_options, names):
    inputs, boundaries = make_packed(*UNEVEN, spare=4, sizes=(32, 32))
    options = make_options(names, inputs[0][None], inputs[1][None])
    check_options(inputs, **boundaries, **options | ({"window": (270, 9)} if "window" in names else {}))


@pytest.mark.usefixtures("kernels")
def test_one_query_for_each_sequence_in_splits(make_packed, check_options, force_splits):
    force_splits(2)
    inputs, boundaries = make_packed(list(range(5)), [0, 150, 151, 290, 300])
    check_options(inputs, **boundaries, causal=True)


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.usefixtures("kernels")
def test_tokens_outside_every_sequence_may_hold_nan(make_packed):
    inputs, boundaries = make_packed([6, 50, 140], [6, 50, 140], spare=9)

    def attend(*x):
        return packed_attention(*x, boundaries["cu_seqlens_q"], backend="triton")

    expected = output_and_grads(attend, inputs, inputs[0])
    for x in inputs:
        x[:6] = x[140:] = torch.nan
    assert_same_bits(output_and_grads(attend, inputs, inputs[0]), expected)


@pytest.mark.usefixtures("kernels")
def test_keys_that_no_query_sees_may_hold_nan(make_packed):
    """One sequence has no queries, and another has keys before their windows."""
    (q, k, v), boundaries = make_packed([0, 2, 2, 5], [0, 30, 60, 200])

    def attend(*x):
        return packed_attention(*x, **boundaries, window=(50, 0), backend="triton")

    expected = output_and_grads(attend, (q, k, v), q)
    k[30:147] = v[30:147] = torch.nan
    assert_same_bits(output_and_grads(attend, (q, k, v), q), expected)


@pytest.mark.usefixtures("kernels")
def test_bad_values_in_the_boundaries_are_harmless(make_packed, device):
    inputs, _ = make_packed([0, 140], [0, 150])
    starts_q, starts_k = torch.tensor([[-5, 90, 20, 2**40], [200, -(2**35), 70, 10**6]], device=device)
    attend = partial(packed_attention, cu_seqlens_q=starts_q, cu_seqlens_k=starts_k, causal=True, backend="triton")
    out, *_ = output_and_grads(attend, inputs, inputs[0])
    assert out.abs().max() <= inputs[2].abs().max()


@pytest.mark.parametrize("starts", [[0], [0, 0], [4, 4]], ids=str)
def test_no_tokens_in_any_sequence(make_packed, check_options, starts):
    inputs, boundaries = make_packed(starts, starts, spare=len(starts) % 2)
    assert not check_options(inputs, **boundaries)[0].any()


def test_compile(make_packed):
    inputs, boundaries = make_packed([0, 9, 30], [0, 20, 45])

    def attend(*x):
        return packed_attention(*x, **boundaries, causal=True, window=(7, None), backend="triton")

    assert_same_bits(*(output_and_grads(f, inputs, inputs[0]) for f in (attend, testing.compiled(attend))))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: {"q": x["q"][None]}, ValueError, r"q must have shape \[T, H, D\]"),
        (lambda x: {"cu_seqlens_q": None}, TypeError, "cu_seqlens_q must be a tensor"),
        (lambda x: {"cu_seqlens_q": x["cu_seqlens_q"].float()}, TypeError, "cu_seqlens_q must have dtype"),
        (lambda x: {"cu_seqlens_k": x["cu_seqlens_k"][:2]}, ValueError, "cu_seqlens_k must have shape"),
        (lambda x: {"cu_seqlens_k": x["cu_seqlens_k"].to("meta")}, ValueError, "cu_seqlens_k must be on"),
        (lambda x: {"cu_seqlens_k": None}, ValueError, "cu_seqlens_k is needed"),
        (lambda x: dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), x["cu_seqlens_q"][:0]), ValueError, "got none"),
    ],
)
def test_refusals(make_packed, backend, change, error, message):
    inputs, boundaries = make_packed([0, 2, 5], [0, 3, 7])
    arguments = dict(zip("qkv", inputs, strict=True)) | boundaries
    with pytest.raises(error, match=message):
        packed_attention(**arguments | change(arguments), backend=backend)
