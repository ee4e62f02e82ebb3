"""The stand-ins for FlashAttention 2, against the formulas in its documentation."""

import inspect
from functools import partial
from itertools import pairwise

import pytest
import torch

from kernel_shared import assert_close, testing
from kernel_shared.testing import assert_same_bits, output_and_grads
from padded_attn.integrations import flash_attn
from padded_attn.integrations.flash_attn import flash_attn_func, flash_attn_varlen_func

OPTIONS = {"dropout_p": 0.0, "softmax_scale": None, "causal": False, "window_size": (-1, -1), "softcap": 0.0}
OPTIONS |= {"alibi_slopes": None, "deterministic": False, "return_attn_probs": False}
COMBINED = {"softmax_scale": 0.4, "causal": True, "window_size": (5, 2), "softcap": 2.0}


def by_formula(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    """The output, and the log-sum-exp as `[..., H, Sq]`. The batch axis is optional."""
    k, v = (x.repeat_interleave(q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    logits = torch.einsum("...ihd,...jhd->...hij", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    queries, keys = logits.shape[-2:]
    ahead = (torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]).to(q.device)
    if softcap > 0:
        logits = softcap * (logits / softcap).tanh()
    if alibi_slopes is not None:
        logits = logits - alibi_slopes[..., None, None] * ahead.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    hidden = (left >= 0) & (ahead < -left) | (right >= 0) & (ahead > right)
    weights = logits.exp().masked_fill(hidden, 0)
    total = weights.sum(-1, keepdim=True)
    out = torch.einsum("...hij,...jhd->...ihd", weights / total.where(total > 0, 1), v)
    return out, total.log().where(total > 0, torch.inf)[..., 0]


def assert_matches(function, formula, inputs):
    exact, grad = [x.double() for x in inputs], torch.randn_like(inputs[0])
    expected = output_and_grads(lambda *x: formula(*x)[0], exact, grad)
    for got, wanted in zip(output_and_grads(function, inputs, grad), expected, strict=True):
        assert_close(got, wanted)
    out, lse, weights = function(*inputs, return_attn_probs=True)
    assert_close(out, expected[0])
    assert_close(lse, formula(*exact)[1])
    assert lse.is_contiguous() and lse.dtype == torch.float32 and weights.shape == (0,)


@pytest.fixture
def inputs(make_inputs):
    return make_inputs(batch=2, keys=12, sizes=(16, 16), dtype=torch.float32)


@pytest.fixture
def starts(device):
    return partial(torch.tensor, dtype=torch.int32, device=device)


@pytest.mark.parametrize(
    ("name", "leading"),
    [
        ("func", "q k v"),
        ("kvpacked_func", "q kv"),
        ("qkvpacked_func", "qkv"),
        ("varlen_func", "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"),
        ("varlen_kvpacked_func", "q kv cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"),
        ("varlen_qkvpacked_func", "qkv cu_seqlens max_seqlen"),
    ],
)
def test_the_arguments_are_those_of_flash_attention_2(name, leading):
    expected = dict.fromkeys(leading.split(), inspect.Parameter.empty) | OPTIONS
    if name == "varlen_func":
        expected["block_table"] = None
    parameters = inspect.signature(getattr(flash_attn, f"flash_attn_{name}")).parameters.values()
    assert [(x.name, x.default) for x in parameters] == list(expected.items())


@pytest.mark.parametrize(
    ("queries", "options"),
    [
        (12, {"softcap": -1.0, "window_size": (-1, -2)}),
        (7, {"window_size": (0, -1)}),
        (7, {"window_size": (-1, 0)}),
        (12, {"window_size": torch.tensor([3, 1])}),
        (19, COMBINED),
    ],
)
def test_dense(make_inputs, queries, options):
    inputs = make_inputs(batch=2, keys=12, queries=queries, sizes=(16, 16), dtype=torch.float32)
    assert_matches(partial(flash_attn_func, **options), partial(by_formula, **options), inputs)


@pytest.mark.parametrize(
    ("queries", "shape", "options"), [(7, (2,), {}), (19, (2, 2), {}), (7, (2, 2), COMBINED), (19, (2,), COMBINED)]
)
def test_alibi(make_inputs, device, queries, shape, options):
    inputs = make_inputs(batch=2, keys=12, queries=queries, sizes=(16, 16), dtype=torch.float32)
    options = options | {"alibi_slopes": torch.rand(shape, device=device)}
    assert_matches(partial(flash_attn_func, **options), partial(by_formula, **options), inputs)


@pytest.mark.parametrize("options", [{}, COMBINED])
def test_varlen_attends_to_each_sequence_alone(make_inputs, starts, options):
    inputs = [x[0] for x in make_inputs(keys=20, queries=16, sizes=(16, 16), dtype=torch.float32)]
    of_q, of_k = [0, 3, 3, 12, 16], [0, 11, 13, 17, 20]

    def one_by_one(q, k, v):
        spans = zip(pairwise(of_q), pairwise(of_k), strict=True)
        outs, lses = zip(*(by_formula(q[a:b], k[c:d], v[c:d], **options) for (a, b), (c, d) in spans), strict=True)
        return torch.cat(outs), torch.cat(lses, 1)

    packing = {"cu_seqlens_q": starts(of_q), "cu_seqlens_k": starts(of_k), "max_seqlen_q": 9, "max_seqlen_k": 11}
    assert_matches(partial(flash_attn_varlen_func, **packing, **options), one_by_one, inputs)


@pytest.mark.parametrize("varlen", [False, True])
@pytest.mark.parametrize("more", [{"dropout_p": 0.3}, {"return_attn_probs": True}])
def test_stacked_inputs_give_the_same_bits(device, starts, varlen, more):
    qkv, options = torch.randn(1, 12, 3, 2, 16, device=device), COMBINED | more
    one = two = ()
    if varlen:
        qkv, cuts = qkv[0], starts([0, 4, 12])
        one, two = (cuts, 8), (cuts, cuts, 8, 8)
    else:
        options["alibi_slopes"] = torch.rand(2, device=device)

    def run(form, *arguments):
        torch.manual_seed(1)
        return getattr(flash_attn, f"flash_attn_{'varlen_' * varlen}{form}")(*arguments, **options)

    expected = run("func", *qkv.unbind(-3), *two)
    assert_same_bits(run("qkvpacked_func", qkv, *one), expected)
    assert_same_bits(run("kvpacked_func", qkv[..., 0, :, :], qkv[..., 1:, :, :], *two), expected)


@pytest.mark.parametrize("varlen", [False, True])
def test_dropout_drops_weights_and_rescales_the_rest(device, starts, varlen):
    # Equal logits, and values that put each weight in a feature of its own.
    zeros, v = torch.zeros(32, 1, 32, device=device), torch.eye(32, device=device)[:, None]
    if varlen:
        weights = flash_attn_varlen_func(zeros, zeros, v, starts([0, 32]), starts([0, 32]), 32, 32, 0.25)
    else:
        weights = flash_attn_func(zeros[None], zeros[None], v[None], 0.25)
    kept = weights[weights != 0]
    assert kept.numel() / 1024 == pytest.approx(0.75, abs=0.06)
    assert_close(kept, torch.full_like(kept, 1 / 32 / 0.75))


def test_compile(inputs, starts, device):
    def both(q, k, v, slopes, cuts):
        options = {"causal": True, "window_size": (5, -1), "softcap": 2.0, "return_attn_probs": True}
        packed = flash_attn_varlen_func(q[0], k[0], v[0], cuts, cuts, 8, 8, **options)
        return *flash_attn_func(q, k, v, alibi_slopes=slopes, **options), *packed

    arguments = *inputs, torch.rand(2, device=device), starts([0, 4, 12])
    for got, wanted in zip(testing.compiled(both)(*arguments), both(*arguments), strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout_p": 0.1, "return_attn_probs": True}, NotImplementedError, "return_attn_probs"),
        ({"window_size": 4}, TypeError, "window_size"),
        ({"window_size": (4, None)}, TypeError, "window_size"),
        ({"softcap": "30"}, TypeError, "softcap"),
        ({"alibi_slopes": [0.5, 0.25]}, TypeError, "alibi_slopes"),
    ],
)
def test_refusals(inputs, options, error, message):
    with pytest.raises(error, match=message):
        flash_attn_func(*inputs, **options)


def test_varlen_refuses_alibi(inputs, starts):
    cuts = starts([0, 12])
    with pytest.raises(NotImplementedError, match="alibi_slopes"):
        flash_attn_varlen_func(*(x[0] for x in inputs), cuts, cuts, 12, 12, alibi_slopes=cuts)


def test_wrong_shapes_are_named(inputs, device):
    with pytest.raises(ValueError, match=r"alibi_slopes must be \[2\] or \[2, 2\]"):
        flash_attn_func(*inputs, alibi_slopes=torch.rand(3, device=device))
    with pytest.raises(ValueError, match="qkv must have shape"):
        flash_attn.flash_attn_qkvpacked_func(torch.stack([inputs[0]] * 2, 2))
