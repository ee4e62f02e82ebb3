"""Pruning skips work, and never more weight than `prune_tol`."""

import math

import pytest
import torch

from forgetting_attn import parallel_forgetting_attn, reference
from forgetting_attn._attention import ops
from forgetting_attn._attention.workspace import BLOCK
from kernel_shared import assert_close


def first_kept_keys(inputs, prune_tol=2**-24):
    """For each head and query, the first key that the kernels visit."""
    q, k, _, _ = inputs
    _, _, plan = ops.FORWARD.op(*inputs, None, None, q.shape[3] ** -0.5, None, prune_tol)
    return (plan[..., 4] * BLOCK).repeat_interleave(BLOCK, 1)[:, : k.shape[1]]


def skipped_weight(inputs, prune_tol):
    """The largest softmax weight, in float64, that any row loses."""
    q, k, _, g = (x[0].double().transpose(0, 1) for x in inputs)
    sums = g.clamp(min=-1e4).cumsum(1)
    logits = q @ k.repeat_interleave(len(q) // len(k), 0).mT * q.shape[2] ** -0.5 + sums[:, :, None] - sums[:, None]
    keys = torch.arange(k.shape[1], device=k.device)
    weights = logits.masked_fill(keys > keys[:, None], -math.inf).softmax(-1)
    return weights.where(keys < first_kept_keys(inputs, prune_tol)[..., None], 0).sum(-1).max().item()


def test_fast_gates_are_pruned_and_slow_ones_are_not(make_inputs):
    inputs = make_inputs(keys=700, gates=(-0.5, -0.3))
    inputs[3][..., 1] /= 1000
    fast, slow = first_kept_keys(inputs)
    assert fast[-1] == 4 * BLOCK and not slow.any()
    assert not first_kept_keys(inputs, prune_tol=0).any()


def distant_key_with_a_huge_logit(q, k, g):
    k[:, 3] = 40 * q[:, -1, :1]


def own_logit_far_below_the_others(q, k, g):
    k[:, 512:] = -6 * q[:, 512:, :1]


def positive_gates_undo_the_decay(q, k, g):
    g[:, 520:530] = 20


def positive_gates_in_the_keys_block(q, k, g):
    g[:, 100:110] = 20


def every_logit_equal(q, k, g):
    q.zero_()


ATTACKS = [
    distant_key_with_a_huge_logit,
    own_logit_far_below_the_others,
    positive_gates_undo_the_decay,
    positive_gates_in_the_keys_block,
    every_logit_equal,
]


@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize("prune_tol", [2**-24, 0.01])
def test_skipped_weight_stays_below_the_tolerance(make_inputs, attack, prune_tol):
    q, k, _, g = inputs = make_inputs(keys=640, gates=(-0.4, -0.2))
    attack(q, k, g)
    assert skipped_weight(inputs, prune_tol) <= prune_tol


def test_the_bound_is_tight_for_equal_logits(make_inputs):
    """Each block forgets a factor of e^4. Skipping three more blocks would break the tolerance."""
    q, _, _, g = inputs = make_inputs(keys=1024, heads=(1, 1))
    q.zero_()
    g.fill_(-4 / BLOCK)
    assert 0.01 * math.exp(-12) < skipped_weight(inputs, 0.01) <= 0.01


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("attack", [distant_key_with_a_huge_logit, positive_gates_undo_the_decay])
def test_outputs_under_attack(make_inputs, attack):
    q, k, _, g = inputs = make_inputs(keys=640, heads=(1, 1), gates=(-0.4, -0.2), dtype=torch.bfloat16)
    attack(q, k, g)
    assert_close(parallel_forgetting_attn(*inputs), reference.parallel_forgetting_attn(*(x.double() for x in inputs)))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("form", ["plain", "window", "packed", "fewer queries"])
def test_gradients_when_heads_of_a_group_keep_different_blocks(device, make_inputs, check, form):
    q, k, v, g = make_inputs(keys=650, gates=(-0.5, -0.3), queries=200 if form == "fewer queries" else None)
    g[..., 1] /= 3
    options = {"window": {"window_size": 400}, "packed": {"cu_seqlens": torch.tensor([0, 30, 650], device=device)}}
    check((q, k, v, g), **options.get(form, {}))


@pytest.mark.usefixtures("kernels")
def test_skipped_values_are_never_read(make_inputs):
    q, k, v, g = make_inputs(keys=640, heads=(1, 1), gates=(-0.5, -0.3))
    v[:, :BLOCK] = torch.nan
    assert parallel_forgetting_attn(q, k, v, g)[:, 2 * BLOCK :].isfinite().all()
    assert parallel_forgetting_attn(q, k, v, g, prune_tol=0)[:, 2 * BLOCK :].isnan().all()
