"""`pruned_share` counts what the kernels skip."""

import math

import pytest
import torch

from forgetting_attn import pruned_share, reference
from kernel_shared import testing


@pytest.fixture
def make(device):
    def make(batch=1, keys=900, queries=None):
        # Drawn on the CPU, so that no device meets a tile whose bound is within rounding of the tolerance.
        q, k = torch.randn(batch, queries or keys, 4, 64).half(), torch.randn(batch, keys, 2, 64).half()
        g = -torch.rand(batch, keys, 4) * torch.tensor([0.001, 0.2, 0.4, 2])
        return [x.to(device) for x in (q, k, g)]

    return make


def test_a_closed_gate_hides_all_but_the_nearest_block(make, backend):
    q, k, g = make(keys=512)
    g[..., :2], g[..., 2:] = 0, -math.inf
    g[:, ::128] = 0
    # Of ten tiles, the four on the diagonal and their three neighbours remain.
    assert pruned_share(q, k, g, backend=backend)[0].tolist() == pytest.approx([0, 0, 0.3, 0.3])
    assert not pruned_share(q, k, g, prune_tol=0, backend=backend).any()


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({}, {"prune_tol": 0.01, "scale": 0.05}),
        ({"queries": 300}, {"window_size": 514}),
        ({"batch": 2, "queries": 700}, {"seq_start": [250, 900]}),
        ({}, {"cu_seqlens": [3, 3, 200, 880]}),
    ],
)
def test_the_plan_matches_the_rule(make, device, shape, options):
    inputs = make(**shape)
    options = {name: torch.tensor(x, device=device) if isinstance(x, list) else x for name, x in options.items()}
    expected = reference.pruned_share(*inputs, **options)
    assert expected[0, 0] == 0 < expected[0, 3]
    torch.testing.assert_close(pruned_share(*inputs, **options, backend="triton"), expected)


def test_empty_tensors(make, backend):
    assert pruned_share(*make(keys=0), backend=backend).tolist() == [[0] * 4]


def test_compile(make):
    inputs = [x.requires_grad_() for x in make(keys=400)]
    testing.assert_same_bits(testing.compiled(pruned_share)(*inputs), pruned_share(*inputs))
