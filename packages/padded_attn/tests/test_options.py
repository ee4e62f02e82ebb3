"""Windows, segments, softcap, sinks, bias and dropout, against the reference in float64."""

import itertools

import pytest
import torch

from kernel_shared import assert_close, testing
from kernel_shared.testing import assert_same_bits, output_and_grads
from padded_attn import padded_attention

OPTIONS = ("window", "segment_ids", "softcap", "sinks", "bias", "dropout_p")
EVERYTHING = (*OPTIONS, "causal", "key_mask")


def attend(*inputs, **options):
    return padded_attention(*inputs, **options, backend="triton")


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("names", list(itertools.combinations(OPTIONS, 2)), ids="+".join)
def test_pairs(make_inputs, make_options, check_options, names):
    inputs = make_inputs(keys=140, sizes=(32, 32))
    check_options(inputs, **make_options(names, *inputs[:2]))


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.usefixtures("kernels", "nothing_is_brief")
@pytest.mark.parametrize("names", [EVERYTHING, [x for x in OPTIONS if x != "bias"]], ids=["all", "optimistic"])
def test_together_with_whole_tiles(make_inputs, make_options, check_options, names):
    inputs = make_inputs(2 if "bias" in names else 1, 400, (2, 1), dtype=torch.bfloat16)
    options = make_options(names, *inputs[:2])
    check_options(inputs, **options, query_mask=options.get("key_mask"))


@pytest.mark.usefixtures("kernels")
def test_together_in_splits(make_inputs, make_options, check_options, force_splits):
    force_splits(3)
    inputs = make_inputs(keys=200, heads=(3, 1))
    check_options(inputs, **make_options(EVERYTHING, *inputs[:2]))


def test_together_in_float32(make_inputs, make_options, check_options):
    inputs = make_inputs(keys=70, sizes=(40, 24), dtype=torch.float32)
    check_options(inputs, **make_options(EVERYTHING, *inputs[:2]))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("queries", "keys", "window"),
    [
        (150, 150, (0, 0)),
        (130, 520, (300, None)),
        (200, 70, (None, 30)),
        (200, 70, (10, 5)),
        (1, 400, (130, 0)),
        (70, 70, (2**40, 2**40)),
    ],
    ids=str,
)
def test_windows(make_inputs, check_options, queries, keys, window):
    check_options(make_inputs(1, keys, (1, 1), queries=queries), window=window)


@pytest.mark.usefixtures("kernels")
def test_cache_rows_before_every_window_may_hold_nan(make_inputs):
    q, k, v = make_inputs(1, 200, (1, 1), queries=3)
    expected = output_and_grads(lambda *x: attend(*x, window=(50, 0)), (q, k, v), q)
    k[:, :147] = v[:, :147] = torch.nan
    assert_same_bits(output_and_grads(lambda *x: attend(*x, window=(50, 0)), (q, k, v), q), expected)


@pytest.mark.usefixtures("kernels")
@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("hidden_by", ["window", "segment_ids"])
def test_hidden_tiles_are_never_read(device, make_inputs, hidden_by):
    """A tile that was read and then masked would spread its NaN, since zero times NaN is NaN."""
    q, k, v = make_inputs(1, 520, (1, 1), (16, 16))
    tokens = torch.arange(520, device=device)[None]
    options = {"window": (100, 100), "segment_ids": (tokens // 200 + 1) % 3}
    q[:, :128] = k[:, :128] = v[:, :128] = q[:, 512:] = torch.nan
    results = output_and_grads(lambda *x: attend(*x, **{hidden_by: options[hidden_by]}), (q, k, v), q)
    assert results[0][:, 256:384].isfinite().all() and results[1][:, 256:384].isfinite().all()
    q, k, v = (x.nan_to_num() for x in (q, k, v))
    grad = q.where(tokens[..., None, None] >= 128, torch.nan)
    results = output_and_grads(lambda *x: attend(*x, **{hidden_by: options[hidden_by]}), (q, k, v), grad)
    assert results[2][:, 256:].isfinite().all() and results[3][:, 256:].isfinite().all()


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("form", ["scattered", "run in two places", "beyond 32 bits", "one run", "strided uint8"])
def test_segment_ids(device, make_inputs, check_options, form):
    tokens = torch.arange(390, device=device)[None]
    ids = {
        "scattered": torch.randint(-3, 3, (1, 390), device=device),
        "run in two places": ((tokens >= 128) & (tokens < 256)).int(),
        "beyond 32 bits": tokens // 100 << 32,
        "one run": tokens.new_zeros(1, 1).expand(1, 390),
        "strided uint8": (torch.arange(780, device=device)[None] // 256).byte()[:, ::2],
    }
    check_options(make_inputs(1, 390, (1, 1), (16, 16)), segment_ids=ids[form])


@pytest.mark.parametrize("cap", [0.01, 30, 1e6])
def test_softcap_is_accurate_at_any_size(make_inputs, check_options, cap):
    q, k, v = make_inputs(keys=40, dtype=torch.float32)
    check_options((3 * q, k, v), softcap=cap)


@pytest.mark.usefixtures("kernels")
def test_a_query_that_sees_no_key_keeps_its_sink(device, make_inputs, make_mask, check_options):
    inputs, sinks = make_inputs(2, 20, (2, 1), queries=160), torch.tensor([2.0, -torch.inf], device=device)
    masks = {"key_mask": make_mask(20, [(0, 20)], []), "query_mask": make_mask(160, [(3, 160)], [(0, 160)])}
    lse = check_options(inputs, causal=True, sinks=sinks, **masks)[1]
    assert_close(lse[1], sinks.expand(160, 2))
    assert lse[0, :3].isneginf().all()


def test_sinks_without_keys(device, make_inputs, check_options):
    sinks = torch.tensor([2.0, 3.0], device=device)
    assert_close(check_options(make_inputs(keys=0, queries=3), sinks=sinks)[1], sinks.expand(1, 3, 2))


def test_sinks_with_the_fused_backward_pass(make_inputs, make_options, check_options, force_fused_backward):
    force_fused_backward()
    inputs = make_inputs(1, 140, (2, 2), dtype=torch.bfloat16, queries=200)
    check_options(inputs, window=(None, 9), **make_options(["sinks"], *inputs[:2]))


@pytest.mark.parametrize(
    "shape", [(2, 2, 70, 75), (2, 1, 70, 75), (70, 75), (2, 1, 1, 75), (2, 70, 1), (1, 2, 1, 1), ()], ids=str
)
@pytest.mark.parametrize("rounds", [1, 40], ids=["whole", "split"])
def test_a_bias_broadcasts_and_gets_its_gradient(device, make_inputs, check_options, monkeypatch, shape, rounds):
    monkeypatch.setattr("padded_attn._attention.launch_gradients_of_options.MOST_ROUNDS", rounds - 1)
    inputs = make_inputs(2, 75, sizes=(16, 16), dtype=torch.float32, queries=70)
    check_options(inputs, atol=1e-5, bias=torch.randn(shape, device=device))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("form", ["bool", "-inf", "least float32", "transposed"])
def test_a_bias_hides(device, make_inputs, check_options, form):
    visible = torch.rand(140, 140, device=device) > 0.3
    visible[7], visible[9, :130] = False, False
    bias = torch.randn(140, 140, device=device)
    forms = {
        "bool": visible,
        "-inf": bias.where(visible, -torch.inf).bfloat16(),
        "least float32": bias.where(visible, torch.finfo(torch.float32).min),
        "transposed": bias.where(visible, -torch.inf).T.contiguous().T,
    }
    out, lse, *_ = check_options(make_inputs(1, 140, (1, 1)), bias=forms[form])
    assert not out[0, 7].any() and lse[0, 7].isneginf().all()


@pytest.mark.usefixtures("kernels")
def test_the_bias_of_hidden_tokens_may_be_nan(device, make_inputs, make_mask, check_options):
    mask = make_mask(140, [(4, 90), (99, 140)])
    bias = torch.randn(140, 140, device=device).where(mask & mask.T, torch.nan)
    check_options(make_inputs(1, 140, (1, 1)), key_mask=mask, query_mask=mask, bias=bias)


@pytest.mark.usefixtures("kernels")
def test_rows_under_a_huge_finite_bias_give_the_mean_and_no_gradient(device, make_inputs):
    q, k, v = make_inputs(1, 140, (1, 1))
    bias = torch.zeros(140, 1, device=device)
    bias[:40, 0] = -torch.logspace(9, 30, 40, device=device)
    out, *actual = output_and_grads(lambda *x: attend(*x, bias=bias), (q, k, v), q)
    assert_close(out[:, :40], v.double().mean(1, keepdim=True).expand(-1, 40, -1, -1))
    for got, wanted in zip(
        actual, output_and_grads(attend, (q, k, v), q.where(bias[:, :, None] == 0, 0))[1:], strict=True
    ):
        assert_close(got, wanted)


def kept_weights(device, dropout_p, backend="triton"):
    """With equal logits and one-hot values, the output shows each weight."""
    zeros, values = torch.zeros(2, 128, 2, 16, device=device), torch.eye(128, device=device)[None, :, None]
    arguments = (zeros.half(), zeros[:, :, :1].half(), values.expand(2, -1, -1, -1).half())
    return padded_attention(*arguments, dropout_p=dropout_p, backend=backend).float() * 128


@pytest.mark.parametrize("dropout_p", [0.1, 0.5])
def test_dropout_drops_its_share_independently(device, backend, dropout_p):
    weights = kept_weights(device, dropout_p, backend)
    assert_close(weights.unique(), torch.tensor([0, 1 / (1 - dropout_p)]), rms=1e-3)
    standard = ((weights == 0).double() - dropout_p) / (dropout_p * (1 - dropout_p)) ** 0.5
    assert standard.mean().abs() < 4 / standard.numel() ** 0.5
    for axis in range(4):
        assert (standard * standard.roll(1, axis)).mean().abs() < 6 / standard.numel() ** 0.5
    for axis in (1, 3):
        assert 0.8 < standard.sum(axis).var() / 128 < 1.25


def test_dropout_follows_the_seed_and_draws_anew(device):
    torch.manual_seed(5)
    first, second = kept_weights(device, 0.5), kept_weights(device, 0.5)
    torch.manual_seed(5)
    assert_same_bits(kept_weights(device, 0.5), first)
    assert 0.45 < (first != second).float().mean() < 0.55
    assert not kept_weights(device, 1).any()


@pytest.mark.gpu
def test_a_cuda_graph_draws_anew_and_follows_edited_segments(make_inputs, device):
    inputs, ids = make_inputs(keys=300), torch.zeros(1, 300, dtype=torch.int64, device=device)
    graph, (dropped, segmented) = testing.captured(
        lambda: (attend(*inputs, dropout_p=0.5), attend(*inputs, segment_ids=ids))
    )
    graph.replay()
    first = dropped.clone()
    ids[:, 170:] = 1
    graph.replay()
    assert not torch.equal(first, dropped)
    assert_same_bits(segmented, attend(*inputs, segment_ids=ids))


def test_checkpointing_drops_the_same_weights(make_inputs):
    inputs, results = make_inputs(keys=40), []
    for wrap in (lambda f, *x: f(*x), lambda f, *x: torch.utils.checkpoint.checkpoint(f, *x, use_reentrant=False)):
        torch.manual_seed(2)
        results.append(
            output_and_grads(lambda *x, w=wrap: w(lambda *y: attend(*y, dropout_p=0.4), *x), inputs, inputs[0])
        )
    assert_same_bits(*results)


def test_compile(make_inputs, make_options):
    inputs = make_inputs(keys=40)
    options = make_options(EVERYTHING, *inputs[:2])
    tensors = (*inputs, options.pop("sinks"), options.pop("bias"))

    def function(q, k, v, sinks, bias):
        return padded_attention(q, k, v, sinks=sinks, bias=bias, **options, backend="triton")

    results = []
    with torch._inductor.config.patch(fallback_random=True):
        for each in (function, testing.compiled(function)):
            torch.manual_seed(3)
            results.append(output_and_grads(each, tensors, inputs[0]))
    assert_same_bits(*results)


def test_options_that_are_off_add_no_launch(make_inputs, launched):
    inputs = make_inputs(keys=40)
    expected = output_and_grads(attend, inputs, inputs[0])
    plain = launched.copy()
    launched.clear()
    actual = output_and_grads(lambda *x: attend(*x, window=(39, None), dropout_p=0), inputs, inputs[0])
    assert_same_bits(actual, expected)
    assert launched == plain
