"""FlashAttention 2's calls with a cache, against loops over requests and tokens in float64."""

import inspect
from functools import partial
from itertools import accumulate

import pytest
import torch

from kernel_shared import assert_close, testing
from kernel_shared.decoding import Requests
from kernel_shared.testing import assert_same_bits
from padded_attn._append.call import append
from padded_attn.integrations.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

CACHES = ("k_cache", "v_cache")


@pytest.fixture(params=["triton", "reference"])
def either_backend(request, device, monkeypatch):
    """These functions take no `backend`, so the device decides."""
    if request.param == "reference":
        if device.type == "cuda":
            pytest.skip("a GPU never runs the reference")
        monkeypatch.setenv("TRITON_INTERPRET", "0")


@pytest.fixture
def ints(device):
    return partial(torch.tensor, dtype=torch.int32, device=device)


@pytest.fixture
def make_call(device, ints):
    def make(layout="paged", queries=1, new=1, lengths=(15, 3), rotary=0, size=16, dtype=torch.float32, **options):
        """Each request has room for 24 tokens."""
        random, batch = partial(torch.randn, device=device, dtype=dtype), len(lengths)
        pool = {"paged": (3 * batch + 1, 8), "rows": (batch, 24)}.get(layout, (batch + 2, 24))
        call = {"q": random(batch, queries, 4, size), "cache_seqlens": ints(lengths)}
        call |= {name: random(*pool, 2, size) for name in CACHES}
        if new:
            call |= {name: random(batch, new, 2, size) for name in "kv"}
        if layout == "paged":
            call["block_table"] = ints(torch.randperm(pool[0])[1:].view(batch, 3).tolist())
        if layout == "indexed":
            call["cache_batch_idx"] = ints(range(batch + 1, 1, -1))
        if rotary:
            angles = 3 * random(24, rotary // 2)
            call |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
        return call | options

    return make


def cloned(call):
    return {name: x.clone() if isinstance(x, torch.Tensor) else x for name, x in call.items()}


def places(call, request):
    """The page and row of each of a request's positions, or `None` where the page is outside the pool."""
    pages, page_size = call["k_cache"].shape[:2]
    table = call.get("block_table", call.get("cache_batch_idx", torch.arange(pages)))
    listed = table[request].reshape(-1).tolist()
    return [(page, row) if 0 <= page < pages else None for page in listed for row in range(page_size)]


def rotated(x, call, position):
    if "rotary_cos" not in call:
        return x
    turn, x = torch.complex(call["rotary_cos"][position], call["rotary_sin"][position]), x.clone()
    pairs = torch.arange(len(turn))
    first, second = (2 * pairs, 2 * pairs + 1) if call.get("rotary_interleaved", True) else (pairs, pairs + len(turn))
    turned = torch.complex(x[:, first], x[:, second]) * turn
    x[:, first], x[:, second] = turned.real, turned.imag
    return x


def by_loops(call):
    """The output, the log-sum-exp and both caches."""
    call = {name: x.cpu() if isinstance(x, torch.Tensor) else x for name, x in cloned(call).items()}
    call |= {name: x.double() for name, x in call.items() if isinstance(x, torch.Tensor) and x.is_floating_point()}
    q, k_cache, v_cache = call["q"], call["k_cache"], call["v_cache"]
    (batch, queries, heads, size), new = q.shape, call["k"].shape[1] if "k" in call else 0
    left, right = call.get("window_size", (-1, -1))
    right = 0 if call.get("causal") else right
    out, lse = q.new_zeros(*q.shape[:3], v_cache.shape[3]), q.new_full((batch, heads, queries), torch.inf)
    for request in range(batch):
        rows, lengths = places(call, request), call["cache_seqlens"]
        past = len(rows) if lengths is None else lengths if isinstance(lengths, int) else int(lengths[request])
        for token, position in enumerate(range(past, past + new)):
            if 0 <= position < len(rows) and rows[position] is not None:
                k_cache[rows[position]] = rotated(call["k"][request, token], call, position)
                v_cache[rows[position]] = call["v"][request, token]
        first, stop = int(call["cache_leftpad"][request]) if "cache_leftpad" in call else 0, min(past + new, len(rows))
        for query, own in enumerate(range(stop - queries, stop)):
            keys = [j for j in range(first, stop) if (left < 0 or j >= own - left) and (right < 0 or j <= own + right)]
            if not (seen := [rows[j] for j in keys if rows[j] is not None]):
                continue
            k, v = (torch.stack([x[row] for row in seen]) for x in (k_cache, v_cache))
            k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
            turned = rotated(q[request, query], call, past + (query if max(left, right) >= 0 else 0))
            logits = (turned * k).sum(2) * call.get("softmax_scale", size**-0.5)
            if cap := call.get("softcap"):
                logits = cap * (logits / cap).tanh()
            out[request, query], lse[request, :, query] = (logits.softmax(0)[..., None] * v).sum(0), logits.logsumexp(0)
    return out, lse, k_cache, v_cache


def check(call):
    expected, before = by_loops(call), cloned(call)
    out, lse = flash_attn_with_kvcache(**call, return_softmax_lse=True)
    assert out.is_contiguous() and lse.is_contiguous() and lse.dtype == torch.float32
    # Rotated queries and keys are rounded to their dtype, which the log-sum-exp inherits.
    assert_close(lse.cpu().to(out.dtype), expected[1], name="lse")
    assert_close(out.cpu(), expected[0], name="out")
    assert torch.equal(call["v_cache"].cpu().double(), expected[3])
    if "rotary_cos" in call:
        assert_close(call["k_cache"].cpu(), expected[2], name="k_cache")
    else:
        assert torch.equal(call["k_cache"].cpu().double(), expected[2])
    assert all(torch.equal(x, call[name]) for name, x in before.items() if torch.is_tensor(x) and name not in CACHES)


def test_the_arguments_are_those_of_flash_attention_2():
    optional = "k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table softmax_scale"
    expected = dict.fromkeys(("q", *CACHES), inspect.Parameter.empty) | dict.fromkeys(optional.split())
    expected |= {"causal": False, "window_size": (-1, -1), "softcap": 0.0, "rotary_interleaved": True}
    expected |= {"alibi_slopes": None, "num_splits": 0, "return_softmax_lse": False}
    parameters = inspect.signature(flash_attn_with_kvcache).parameters.values()
    assert [(x.name, x.default) for x in parameters] == list(expected.items())


@pytest.mark.parametrize(
    "case",
    [
        {"dtype": torch.float16, "size": 64},
        {"layout": "rows", "queries": 3, "new": 3, "causal": True, "softmax_scale": 0.7, "softcap": 1.5},
        {"layout": "spare rows", "cache_seqlens": 7, "num_splits": 3},
        {"layout": "indexed", "queries": 2, "new": 4, "size": 11},
        {"layout": "indexed", "new": 0, "cache_seqlens": None, "window_size": (4, 2)},
        {"new": 0, "cache_seqlens": None, "queries": 3},
        {"new": 0, "lengths": (2, 0), "queries": 3, "causal": True},
        {"queries": 3, "new": 3, "rotary": 16, "causal": True, "window_size": (5, 2), "dtype": torch.float16},
        {"queries": 3, "new": 2, "rotary": 8, "rotary_interleaved": False},
        {"queries": 3, "new": 3, "rotary": 8, "window_size": (4, 0)},
    ],
    ids=lambda case: "-".join(f"{name}={x}" for name, x in case.items()),
)
def test_results(make_call, either_backend, case):
    check(make_call(**case))


@pytest.mark.parametrize("layout", ["indexed", "paged"])
def test_left_padding(make_call, ints, either_backend, layout):
    check(make_call(layout, 2, 2, rotary=8, causal=layout == "paged", cache_leftpad=ints([9, 3])))


@pytest.mark.parametrize("layout", ["rows", "indexed", "paged"])
def test_tokens_beyond_the_cache_are_dropped(make_call, either_backend, layout):
    check(make_call(layout, new=3, lengths=(22, 24, 900, -2, -7)))


@pytest.mark.parametrize("bad", [-1, 7, -(2**31), 2**31 - 1])
def test_tokens_of_a_bad_page_are_dropped(make_call, ints, either_backend, bad):
    """The other request writes to the rows that a wrapped or clamped id would hit."""
    check(make_call(new=2, lengths=(7, 7), block_table=ints([[0, 6, 1], [bad, bad, 2]])))
    check(make_call("indexed", lengths=(5, 5), cache_batch_idx=ints([bad, bad])))


def test_rotary_positions_beyond_the_tables_write_nothing(make_call, either_backend):
    call = make_call(lengths=(2**31 - 1, -30), rotary=8)
    before = cloned(call)
    assert flash_attn_with_kvcache(**call).isfinite().all()
    assert_same_bits([call[name] for name in CACHES], [before[name] for name in CACHES])


def test_odd_strides_many_heads_and_values_of_another_size(device, ints, backend):
    k, v = (testing.scrambled(torch.randn(2, 3, 9, size, device=device)) for size in (130, 7))
    caches = [testing.scrambled(torch.zeros(2, 6, 9, size, device=device)) for size in (130, 7)]
    append(k, v, *caches, ints([1, 0, 3, 0])[::2], ints([[1, 9], [0, 9]]).long()[:, :1], backend=backend)
    for new, cache in zip((k, v), caches, strict=True):
        assert torch.equal(cache[1, 1:4], new[0]) and torch.equal(cache[0, 3:], new[1])
        assert cache.count_nonzero() == new.numel()


@pytest.mark.gpu
def test_offsets_past_2_to_the_31(device, ints):
    k = torch.randn(1, 1, 2, 16, device=device, dtype=torch.float16)
    caches = [testing.spread_out(k.new_zeros(3, 4, 2, 16), 0), k.new_zeros(3, 4, 2, 16)]
    append(k, k, *caches, ints([1]), ints([[2]]))
    assert torch.equal(caches[0][2, 1], k[0, 0]) and torch.equal(*caches)


@pytest.mark.parametrize("case", [{"lengths": (), "layout": "rows"}, {"queries": 0}])
def test_empty_calls(make_call, either_backend, case):
    call = make_call(**case)
    assert flash_attn_with_kvcache(**call).shape == call["q"].shape


REFUSALS = [
    (lambda x: {"alibi_slopes": x["q"][0, 0, :, 0]}, NotImplementedError, "alibi_slopes"),
    (lambda x: {"window_size": (3, -1)}, NotImplementedError, "window_size"),
    (lambda x: {"cache_seqlens": None}, ValueError, "need cache_seqlens"),
    (lambda x: {"cache_seqlens": x["cache_seqlens"][:1]}, ValueError, "cache_seqlens must have shape"),
    (lambda x: {"cache_seqlens": 3.0}, TypeError, "cache_seqlens must be a tensor"),
    (lambda x: {"cache_batch_idx": x["cache_seqlens"]}, ValueError, "block_table and cache_batch_idx"),
    (lambda x: {"cache_leftpad": x["block_table"]}, ValueError, "cache_leftpad must have shape"),
    (lambda x: {"v": None}, ValueError, "k and v must be given together"),
    (lambda x: {"v": x["v"].half()}, TypeError, "v must have dtype"),
    (lambda x: {"v": x["v"][:, :1]}, ValueError, "v must have shape"),
    (lambda x: {"q": x["q"][:, :, :3]}, ValueError, "multiple of k's 2 heads"),
    (lambda x: {"v_cache": x["v_cache"][:1].expand_as(x["v_cache"])}, ValueError, "v_cache must not be expanded"),
    (lambda x: {name: x[name][:, :6] for name in CACHES}, ValueError, "power of two"),
    (lambda x: {"rotary_sin": None}, ValueError, "rotary_cos and rotary_sin"),
    (lambda x: {"k": None, "v": None}, ValueError, "with k and v"),
    (lambda x: {name: x[name][:23] for name in ("rotary_cos", "rotary_sin")}, ValueError, "at least 24 positions"),
    (lambda x: {"softcap": 1e31}, ValueError, "softcap"),
    (lambda x: {"softmax_scale": "1"}, TypeError, "scale"),
    (lambda x: {"num_splits": -1}, ValueError, "num_splits"),
    (lambda x: {"return_softmax_lse": 0}, TypeError, "return_softmax_lse"),
]


def test_refusals_come_before_any_write(make_call):
    call = make_call(queries=2, new=2, rotary=8)
    flash_attn_with_kvcache(**cloned(call))  # A call that is remembered must excuse no other.
    before = cloned(call)
    for change, error, message in REFUSALS:
        with pytest.raises(error, match=message):
            flash_attn_with_kvcache(**call | change(call))
        assert all(torch.equal(call[name], before[name]) for name in CACHES), message


def test_a_repeated_step_is_prepared_once(make_call, launched):
    check(make_call())
    with testing.recorded_preparations() as preparations:
        check(make_call(lengths=(8, 23)))
    assert not preparations and launched.count("append_kernel") == 2


def test_no_autocast_and_no_gradient(make_call, device, either_backend):
    call = make_call(rotary=8)
    expected = flash_attn_with_kvcache(**cloned(call))
    with torch.autocast(device.type, torch.float16):
        out = flash_attn_with_kvcache(**call | {name: call[name].requires_grad_() for name in "qkv"})
    assert_same_bits(out, expected)
    assert not (out.requires_grad or call["k_cache"].requires_grad)


@pytest.mark.parametrize(
    "case",
    [{}, pytest.param({"layout": "spare rows", "queries": 3, "rotary": 8, "cache_seqlens": 5}, marks=pytest.mark.gpu)],
)
def test_compile(make_call, case):
    call = make_call(**case, return_softmax_lse=True)
    expected = by_loops(call)
    results = testing.compiled(flash_attn_with_kvcache)(**call)
    for got, wanted in zip((*results, *map(call.get, CACHES)), expected, strict=True):
        assert_close(got.cpu(), wanted)


def test_the_operator(make_call):
    call = make_call()
    arguments = [call[name] for name in ("k", "v", *CACHES, "cache_seqlens", "block_table")]
    torch.library.opcheck(torch.ops.padded_attn.append.default, arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("rotary", [0, 32])
def test_a_graph_follows_lengths_and_tables_that_are_edited(make_call, rotary):
    call = make_call(rotary=rotary, size=64, dtype=torch.float16)
    graph, out = testing.captured(partial(flash_attn_with_kvcache, **call))
    call["cache_seqlens"] += 4
    call["block_table"].copy_(call["block_table"].flip(0))
    eager = cloned(call)
    graph.replay()
    assert_same_bits([out, *map(call.get, CACHES)], [flash_attn_with_kvcache(**eager), *map(eager.get, CACHES)])


@pytest.fixture
def varlen(device, ints):
    lengths = [40, 9, 2]
    step = Requests(lengths, [5, 1, 3], (4, 2), (16, 16), dtype=torch.float32).arguments(device)
    call = {"q": step["q"], "k": step["k_cache"], "v": step["v_cache"], "block_table": step["block_table"]}
    call |= {"cu_seqlens_q": step["cu_seqlens_q"], "cu_seqlens_k": ints([0, *accumulate(lengths)])}
    return call | {"max_seqlen_q": 5, "max_seqlen_k": 40}


@pytest.mark.parametrize("options", [{"causal": True, "softcap": 1.5, "softmax_scale": 0.6}, {"window_size": (6, 0)}])
def test_varlen_reads_pages(varlen, either_backend, options):
    out, lse, _ = flash_attn_varlen_func(**varlen, **options, return_attn_probs=True)
    assert_same_bits(flash_attn_varlen_func(**varlen, **options), out)
    for request, length in enumerate(varlen["cu_seqlens_k"].diff().tolist()):
        own = slice(*varlen["cu_seqlens_q"][request : request + 2].tolist())
        call = {"q": varlen["q"][None, own], "k_cache": varlen["k"], "v_cache": varlen["v"], "cache_seqlens": length}
        expected = by_loops(call | options | {"block_table": varlen["block_table"][request, None]})
        assert_close(out[own].cpu(), expected[0][0])
        assert_close(lse[:, own].cpu(), expected[1][0])


def test_varlen_refusals_with_pages(varlen):
    with pytest.raises(NotImplementedError, match="block_table only with causal"):
        flash_attn_varlen_func(**varlen)
    with pytest.raises(NotImplementedError, match="block_table only with dropout_p=0"):
        flash_attn_varlen_func(**varlen, causal=True, dropout_p=0.1)
    varlen["q"].requires_grad_()
    with pytest.raises(NotImplementedError, match="no gradient with block_table"):
        flash_attn_varlen_func(**varlen, causal=True)
    with torch.no_grad():
        flash_attn_varlen_func(**varlen, causal=True)
