"""`count_forgotten` counts only keys whose weight is below the tolerance, and nearly all that the bound allows."""

import math
from functools import partial

import pytest
import torch

from forgetting_attn import count_forgotten, forgetting_attn_decode, reference
from kernel_shared import assert_close, testing
from kernel_shared.decoding import Requests, in_float64
from kernel_shared.repeated_calls import assert_every_parameter_counts
from kernel_shared.testing import assert_same_bits


def count(step, *arguments, function=count_forgotten, **options):
    return function(step["g_cache"], step["cache_seqlens"], *arguments, block_table=step["block_table"], **options)


def test_a_count_worked_by_hand(device, backend):
    """2 x 3 - (1000 - s) / 2 + log(s) < log(0.001) up to s = 960. With gates of -2, it holds up to 990."""
    gates = torch.tensor([-2, -0.5, -2, -2, -2, 0], device=device).expand(2, 1000, 6)
    counts = count_forgotten(gates, torch.tensor([1000, 3], device=device), 3, 3, prune_tol=1e-3, backend=backend)
    assert counts.dtype == torch.int32 and counts.tolist() == [[960, 990, 0], [0, 0, 0]]


@pytest.mark.parametrize(("heads", "page_size"), [((2, 2), None), ((6, 2), 16), ((20, 1), 1)])
def test_the_kernel_rounds_towards_keeping(device, heads, page_size):
    step = Requests([3000, 0, 1, 700], 1, heads, (1, 1), page_size, gates=(-0.1, 0)).arguments(device)
    step["g_cache"][..., 0] /= 3
    counts, exact = count(step, 4.0, heads[1], backend="triton"), count(step, 4.0, heads[1], backend="reference")
    assert exact[0].min() > 500
    assert ((counts <= exact) & (counts >= exact - 2)).all()


def test_the_worst_logits_lose_less_than_the_tolerance_and_not_far_less(device, backend):
    """The forgotten keys have the largest logits and the others the least. Only they have values, and gates of 0."""
    gates = torch.zeros(1, 600, 1, dtype=torch.float64, device=device)
    gates[:, 500], gates[:, 501:] = -19.2, 0
    lengths = torch.tensor([501], device=device)
    counts = count_forgotten(gates, lengths, 3.0, 1, prune_tol=1e-3, backend=backend)
    assert counts.item() == 500
    old = (torch.arange(600, device=device) < 500).double().view(1, 600, 1, 1)
    weight = reference.forgetting_attn_decode(old[:, :1], 6 * old - 3, old, gates, lengths, 1.0).item()
    assert 0.9e-3 < weight < 1e-3


def test_freed_pages_may_be_used_again(device):
    step = Requests([900, 500], 1, (4, 2), gates=(-0.5, 0)).arguments(device)
    step["g_cache"][..., :2] /= 2
    for name in ("q", "k_cache"):
        step[name] = torch.nn.functional.rms_norm(step[name], (64,))
    expected = reference.forgetting_attn_decode(**in_float64(step))
    starts = count(step, 8.1, 2, backend="triton")
    assert (starts[:, 0] < starts[:, 1]).all() and starts.min() > 100
    for row, freed in zip(step["block_table"], starts.amin(1) // 16, strict=True):
        for cache in ("k_cache", "v_cache", "g_cache"):
            step[cache][row[:freed]] = math.nan
    assert_close(forgetting_attn_decode(**step, seq_start=starts, backend="triton"), expected)
    assert_same_bits(count(step, 8.1, 2, seq_start=starts, backend="triton"), starts)


def test_closed_gates_nan_and_no_tolerance(device, backend):
    gates, lengths = torch.zeros(2, 50, 1, device=device), torch.tensor([50, 50], device=device)
    gates[:, 20], gates[1, 30] = -math.inf, math.nan
    counted = partial(count_forgotten, gates, lengths, key_heads=1, backend=backend)
    assert counted(1e4).tolist() == [[20], [0]]
    assert counted(1.0, seq_start=lengths - torch.tensor([10, -5], device=device)).tolist() == [[40], [50]]
    assert not counted(1.0, prune_tol=0).any() and not counted(math.inf).any()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"logit_bound": -1}, ValueError, "logit_bound must be at least 0"),
        ({"logit_bound": math.nan}, ValueError, "logit_bound must be at least 0"),
        ({"logit_bound": torch.ones(())}, TypeError, "logit_bound must be a Python number"),
        ({"key_heads": 3}, ValueError, "key_heads must divide g_cache's 4 heads"),
        ({"prune_tol": 1}, ValueError, "prune_tol must be"),
    ],
)
def test_refusals(device, backend, changes, error, message):
    tensors = torch.zeros(1, 5, 4, device=device), torch.tensor([5], device=device)
    with pytest.raises(error, match=message):
        count_forgotten(*tensors, **{"logit_bound": 1, "key_heads": 2} | changes, backend=backend)


def test_every_parameter_counts(device):
    def setting(length, start, table, logit_bound, key_heads, prune_tol):
        lengths, starts, table = (torch.tensor([x], device=device) for x in (length, start, table))
        tensors = {"g_cache": -torch.rand(2, 64, 2, device=device), "cache_seqlens": lengths, "block_table": table}
        return tensors | {
            "seq_start": starts,
            "logit_bound": logit_bound,
            "key_heads": key_heads,
            "prune_tol": prune_tol,
        }

    settings = setting(120, 0, [0, 1], 1.0, 2, 1e-3), setting(100, 115, [0, -1], 9.0, 1, 1e-9)
    assert_every_parameter_counts(count_forgotten, *settings)


def test_compile(device):
    step = Requests([300, 90], 1, (4, 2), gates=(-1, 0)).arguments(device)
    assert_same_bits(count(step, 2.0, 2, function=testing.compiled(count_forgotten)), count(step, 2.0, 2))


def test_a_paused_request_keeps_its_start_and_each_head_stops_at_its_own_nan(device, backend):
    gates = torch.full((2, 200, 16), -1.0, device=device)
    gates[..., :8], gates[0, 120, 12] = -0.2, math.nan
    lengths, starts = torch.tensor([[200, 0], [0, 150]], device=device)
    assert count_forgotten(gates, lengths, 1, 1, seq_start=starts, backend=backend).tolist() == [[84], [150]]
