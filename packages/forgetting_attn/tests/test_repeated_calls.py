"""A call that repeats an earlier one's layouts and options does nothing but launch, and no other call does."""

import pytest
import torch

from forgetting_attn import forgetting_attn_decode, parallel_forgetting_attn, pruned_share
from kernel_shared.repeated_calls import assert_every_parameter_counts
from kernel_shared.testing import assert_same_bits, output_and_grads, recorded_preparations


@pytest.fixture
def indices(device):
    return lambda *values: torch.tensor(values, device=device)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.usefixtures("kernels")
def test_every_parameter_of_attention_counts(make_inputs, indices, training):
    first, second = ([x.requires_grad_(training) for x in make_inputs(keys=20, heads=(1, 1))] for _ in range(2))
    changes = dict(zip("qkvg", second, strict=True), scale=0.9, window_size=5, prune_tol=0.5)
    changes |= {"cu_seqlens": indices(0, 7, 20), "seq_start": indices(4)}
    arguments = dict(zip("qkvg", first, strict=True), scale=0.1)
    # So short a call has nothing to prune. The next test covers that.
    assert_every_parameter_counts(parallel_forgetting_attn, arguments, changes, no_effect=("prune_tol",))


def test_a_new_tolerance_prunes_anew(make_inputs):
    q, k, v, g = make_inputs(keys=384, heads=(1, 1), sizes=(16, 16), gates=(-0.06, -0.06), dtype=torch.float32)
    exact, pruned = (parallel_forgetting_attn(q * 0, k, v, g, prune_tol=tol) for tol in (0.0, 0.9))
    assert not exact.equal(pruned)


def test_every_parameter_of_pruned_share_counts(make_inputs, indices):
    q, k, _, g = make_inputs(keys=640, heads=(1, 1), sizes=(16, 16), gates=(-0.4, -0.3))
    changes = {"q": q * 20, "k": k * 20, "g": g / 20, "scale": 5.0, "window_size": 300, "prune_tol": 0.0}
    changes |= {"cu_seqlens": indices(0, 256, 640), "seq_start": indices(200)}
    assert_every_parameter_counts(pruned_share, {"q": q, "k": k, "g": g}, changes)


def test_every_parameter_of_decoding_counts(make_inputs, indices):
    names = ("q", "k_cache", "v_cache", "g_cache")
    first, second = (dict(zip(names, make_inputs(keys=20, queries=1), strict=True)) for _ in range(2))
    changes = {"cache_seqlens": indices(9), "scale": 0.9, "window_size": 5, "seq_start": indices(4)}
    changes |= {"block_table": indices([-1]), "cu_seqlens_q": indices(0, 0)}
    first |= {"cache_seqlens": indices(18), "cu_seqlens_q": indices(0, 1)}
    first["q"], second["q"] = first["q"][0], second["q"][0]
    assert_every_parameter_counts(forgetting_attn_decode, first, second | changes)


@pytest.mark.usefixtures("kernels")
def test_training_under_autocast_is_prepared_once(device, make_inputs):
    inputs = make_inputs(keys=40, dtype=torch.float32)

    def step():
        with torch.autocast(device.type, torch.float16):
            return output_and_grads(parallel_forgetting_attn, inputs, inputs[0])

    first = step()
    with recorded_preparations() as prepared:
        assert_same_bits(step(), first)
    assert not prepared


@pytest.mark.usefixtures("kernels")
def test_a_graph_that_is_kept_gives_its_gradients_again(make_inputs):
    inputs = [x.requires_grad_() for x in make_inputs(2, 140, (2, 2))]
    out = parallel_forgetting_attn(*inputs)
    first, second = (torch.autograd.grad(out, inputs, out.detach(), retain_graph=True) for _ in range(2))
    assert all(gradient.isfinite().all() for gradient in first)
    assert_same_bits(second, first)
