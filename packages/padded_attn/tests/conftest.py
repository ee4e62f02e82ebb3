from functools import partial

import pytest
import torch

import padded_attn
from kernel_shared import assert_close
from kernel_shared.accuracy import RMS_FLOOR
from kernel_shared.testing import force_family, forget_prepared_calls, output_and_grads, prefer_family
from padded_attn import padded_attention, reference
from padded_attn._attention import launch_pass, tuning


@pytest.fixture(params=["portable", "pipelined"])
def kernels(request, device, monkeypatch):
    """Run the test with each family of kernels, and fail it unless that family, and no other, ran."""
    launched = force_family(request.param, tuning, device, monkeypatch)
    yield request.param
    assert launched, f"no {request.param} kernel ran"


@pytest.fixture
def nothing_is_brief(monkeypatch, force_splits):
    """Make small calls run as large ones do: unsplit, with tile lists, claimed jobs and the optimistic softmax."""
    monkeypatch.setattr("padded_attn._common.attention.config.BRIEF_PAIRS", 0)
    force_splits(1)


@pytest.fixture
def force_splits(monkeypatch):
    def force(count):
        """The keys' kernel splits a head's queries only in whole multiples of the group."""

        def count_splits(name, problem, *_, **__):
            return count - count % problem.group if name == "backward_dkdv" and count > problem.group else count

        monkeypatch.setattr(launch_pass, "count_splits", count_splits)
        forget_prepared_calls()

    return force


@pytest.fixture
def force_fused_backward(device, monkeypatch):
    def force():
        prefer_family("pipelined", tuning, device, monkeypatch)
        monkeypatch.setattr(tuning, "select_backward_dkdv", lambda problem: tuning.FUSED_BACKWARD[problem.width])

    return force


@pytest.fixture
def make_inputs(device):
    def make(batch=1, keys=150, heads=(2, 1), sizes=(64, 64), dtype=torch.float16, queries=None):
        shapes = [
            (keys if queries is None else queries, heads[0], sizes[0]),
            (keys, heads[1], sizes[0]),
            (keys, heads[1], sizes[1]),
        ]
        return [torch.randn(batch, *shape, device=device).to(dtype) for shape in shapes]

    return make


@pytest.fixture
def make_mask(device):
    def make(length, *rows):
        """Each row is a list of the (start, stop) of its real tokens."""
        mask = torch.zeros(len(rows), length, dtype=torch.bool, device=device)
        for row, runs in zip(mask, rows, strict=True):
            for start, stop in runs:
                row[start:stop] = True
        return mask

    return make


@pytest.fixture
def check():
    """Compare the kernel's output and gradients with the reference's in float64, with NaN in every hidden token."""

    def compare(inputs, key_mask=None, atol=0.0, **options):
        q, k, v = inputs
        grad = torch.randn(*q.shape[:3], v.shape[3], device=q.device).to(q.dtype)
        exact = [x.double() for x in inputs]
        expected = output_and_grads(lambda *x: reference.padded_attention(*x, key_mask, **options), exact, grad)
        if key_mask is not None:
            k[key_mask == 0] = v[key_mask == 0] = torch.nan
        if (query_mask := options.get("query_mask")) is not None:
            q[query_mask == 0] = grad[query_mask == 0] = torch.nan
        actual = output_and_grads(lambda *x: padded_attention(*x, key_mask, **options, backend="triton"), inputs, grad)
        for name, got, wanted in zip(("out", "dq", "dk", "dv"), actual, expected, strict=True):
            assert_close(got, wanted, atol=atol, name=name)
        for got, mask in zip(actual, (query_mask, query_mask, key_mask, key_mask), strict=True):
            assert mask is None or not got[mask == 0].any()
        return actual

    return compare


@pytest.fixture
def make_options(device):
    def make(names, q, k):
        """A setting for each of the named options that cuts through tiles."""
        batch, queries, heads, keys = *q.shape[:3], k.shape[1]
        columns = torch.arange(keys, device=device)
        shifted = columns + 7 * torch.arange(batch, device=device)[:, None]
        settings = {
            "causal": True,
            "key_mask": (shifted >= 5) & (shifted % 97 != 96),
            "window": (keys * 3 // 4, 20),
            "segment_ids": 3 - (shifted >= 20).long() + 5 * (shifted >= keys - 9),
            "softcap": 1.5,
            "sinks": torch.linspace(1, 5, heads, device=device),
            "bias": torch.randn(1, heads, queries, keys, device=device).to(q.dtype),
            "dropout_p": 0.3,
        }
        return {name: settings[name] for name in names}

    return make


@pytest.fixture
def check_options():
    """As `check`, for either function, with the log-sum-exp and the gradients of the sinks and the bias."""

    def compare(inputs, atol=1e-6, **options):
        name = "packed_attention" if "cu_seqlens_q" in options else "padded_attention"
        q, k, v = (x.clone() for x in inputs)
        learned = [x for x in ("sinks", "bias") if options.get(x) is not None and options[x].is_floating_point()]
        grad = torch.randn(*q.shape[:-1], v.shape[-1], device=q.device).to(q.dtype)
        grad_lse = torch.randn(q.shape[:-1], device=q.device)

        def run(function, tensors):
            leaves = [x.detach().requires_grad_() for x in tensors]
            torch.manual_seed(1)
            out, lse = function(*leaves[:3], **options | dict(zip(learned, leaves[3:], strict=True)), return_lse=True)
            return out, lse, *torch.autograd.grad((out, lse), leaves, (grad.to(out.dtype), grad_lse.to(lse.dtype)))

        expected = run(getattr(reference, name), [x.double() for x in (*inputs, *map(options.get, learned))])
        if (key_mask := options.get("key_mask")) is not None:
            k[key_mask == 0] = v[key_mask == 0] = torch.nan
        if (query_mask := options.get("query_mask")) is not None:
            q[query_mask == 0] = grad[query_mask == 0] = torch.nan
        actual = run(partial(getattr(padded_attn, name), backend="triton"), (q, k, v, *map(options.get, learned)))
        for result, got, wanted in zip(("out", "lse", "dq", "dk", "dv", *learned), actual, expected, strict=True):
            # A sink's gradient is one sum of many terms with both signs, each of which holds the output's rounding.
            floor = max(RMS_FLOOR[q.dtype], RMS_FLOOR[got.dtype])
            spread = floor * grad_lse.numel() ** 0.5 if result == "sinks" else 0
            assert_close(got, wanted, rms=floor, atol=atol + spread, name=result)
        return actual

    return compare
