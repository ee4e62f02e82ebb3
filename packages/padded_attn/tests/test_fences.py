"""Every test of the Hopper kernels under the interpreter also checks their fences. These show that it can tell."""

import importlib
import traceback

import pytest
import torch

from kernel_shared import fence_model
from kernel_shared.fence_model import MissingFenceError

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="the model of Gluon runs only under the interpreter"),
    pytest.mark.parametrize("kernels", ["pipelined"], indirect=True),
]


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        ("make_ring", "a TMA copy can overtake an ordinary store"),
        ("release", "a TMA copy can overtake an ordinary load"),
        ("rewrite", "a matmul can overtake an ordinary store"),
    ],
)
def test_a_missing_fence_fails(kernels, make_inputs, make_mask, check, monkeypatch, operation, message):
    def fence_unless_called_by_the_operation():
        if operation not in [frame.name for frame in traceback.extract_stack()]:
            fence_model.fence()

    rings = importlib.import_module("padded_attn._common.rings")
    monkeypatch.setattr(rings, "fence_async_shared", fence_unless_called_by_the_operation)
    with pytest.raises(Exception, match=f"{MissingFenceError.__name__}.*{message}"):
        check(make_inputs(2, 140, (2, 2)), make_mask(140, [(0, 100)], [(9, 140)]))


def test_a_fence_without_a_barrier_fails(kernels, make_inputs, make_mask, check, monkeypatch):
    monkeypatch.setattr("padded_attn._common.rings._barrier", lambda: None)
    with pytest.raises(Exception, match=MissingFenceError.__name__):
        check(make_inputs(1, 140), make_mask(140, [(0, 100)]))
