"""Each kind of rotation function in transformers, called as its model calls it, against the function itself."""

import importlib

import pytest
import torch

from kernel_shared import assert_close
from kernel_shared.testing import assert_same_bits
from rotary.integrations.transformers import patch

pytest.importorskip("transformers")

BHTD, BTHD = (2, 3, 5, 16), (2, 5, 3, 16)
# The model, the call, and the shapes of the states and of the tables.
CALLS = {
    "one tensor": ("gemma3n", "apply_rotary_pos_emb(q, cos, sin, unsqueeze_dim=2)", BTHD, (2, 5, 16)),
    "sines first": ("gptj", "apply_rotary_pos_emb(q, sin, cos)", BTHD, (2, 5, 8)),
    "optional keys": ("qwen4_exp", "apply_rotary_pos_emb(q, cos=cos, sin=sin, unsqueeze_dim=2)", BTHD, (1, 5, 8)),
    "no batch": ("qwen2_vl", "apply_rotary_pos_emb_vision(q, k, cos, sin)", BTHD[1:], (5, 16)),
    "shared tables": ("pixtral", "apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=0)", BHTD, (5, 16)),
    "tables with heads": ("sam3", "apply_rotary_pos_emb_2d(q, k, cos=cos, sin=sin)", BHTD, (1, 1, 5, 16)),
    "tables that broadcast": ("sam3", "apply_rotary_pos_emb_2d(q, k, cos=cos, sin=sin)", BHTD, (1, 5, 16)),
    "last tokens": ("dinov3_vit", "apply_rotary_pos_emb(q, k, cos, sin)", BHTD, (4, 16)),
    "last features": ("deepseek_v4", "apply_rotary_pos_emb(q, cos, sin)", BHTD, (2, 5, 3)),
    "complex": ("llama4", "apply_rotary_emb(q, k, turns)", BTHD, (2, 5, 8)),
    "complex, heads first": ("deepseek_v2", "apply_rotary_emb(q, k, turns)", BHTD, (1, 5, 8)),
    "complex, shared": ("llama4", "vision_apply_rotary_emb(q, k, freqs_ci=turns)", BTHD, (5, 1, 8)),
    "through a helper": ("gemma4", "apply_multidimensional_rope(q, cos, sin, q[..., :2])", BTHD, (2, 5, 16)),
}


@pytest.fixture
def layer_that_calls(tmp_path):
    def make(model, call, decorator=""):
        file = tmp_path / "layer.py"
        file.write_text(f"{decorator}\ndef forward(self, q, k, cos, sin, turns=None):\n    return {call}\n")
        scope = dict(vars(importlib.import_module(f"transformers.models.{model}.modeling_{model}")))
        del scope["__name__"]
        exec(compile(file.read_text(), file, "exec"), scope)
        return type("Layer", (torch.nn.Module,), {"forward": scope["forward"]})()

    return make


def random_inputs(shape, table_shape, device):
    q, k = (torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    # With short numbers, a complex product has the same bits whether or not its multiplications are fused.
    cos, sin = torch.randn(2, *table_shape, device=device).bfloat16().float()
    return q, k, cos, sin, torch.complex(cos, sin)


def step(layer, inputs):
    results = layer(*inputs)
    results = (results,) if isinstance(results, torch.Tensor) else results
    return results, torch.autograd.grad(results, inputs[: len(results)], [x.detach().cos() for x in results])


@pytest.mark.parametrize(("model", "call", "shape", "table_shape"), CALLS.values(), ids=CALLS)
def test_results_and_gradients(layer_that_calls, device, launched, model, call, shape, table_shape):
    layer, inputs = layer_that_calls(model, call), random_inputs(shape, table_shape, device)
    expected, expected_grads = step(layer, inputs)
    change = patch(layer)
    for _ in range(2):  # The second call is a prepared one.
        launched.clear()
        results, grads = step(layer, inputs)
        assert len(launched) == (4 if "multi" in call else 2) and change.ran == {"Layer"}
        assert_same_bits(results, expected)
        for got, wanted in zip(grads, expected_grads, strict=True):
            assert_close(got, wanted, rms=1e-2)  # The model's own rounds each term of a gradient to bf16.


@pytest.mark.parametrize("kind", ["last tokens", "last features", "complex", "through a helper"])
@torch.no_grad()
def test_compile(layer_that_calls, device, launched, kind):
    model, call, *shapes = CALLS[kind]
    layer, inputs = layer_that_calls(model, call), random_inputs(*shapes, device)
    expected = layer(*inputs)
    patch(layer)
    torch.compiler.reset()
    assert_same_bits(torch.compile(layer, backend="aot_eager", fullgraph=True)(*inputs), expected)
    assert launched


def test_a_rotation_that_works_in_place_is_left_alone(layer_that_calls, device):
    layer = layer_that_calls("llama4", "(apply_rope(x := q.clone(), turns), x)[1]")
    scope = type(layer).forward.__globals__
    scope["apply_rope"] = lambda x, freqs: x.copy_(scope["apply_rotary_emb"](x, x, freqs)[0])
    inputs = random_inputs(BTHD, (2, 5, 8), device)
    expected, change = layer(*inputs), patch(layer)
    assert_same_bits(layer(*inputs), expected)
    assert list(change.left_alone) == ["Layer"]


def test_a_decorator_still_applies(layer_that_calls, device, launched):
    layer = layer_that_calls("llama", "apply_rotary_pos_emb(q, k, cos, sin)", "@torch.no_grad()")
    inputs = random_inputs(BHTD, (2, 5, 16), device)
    with patch(layer):
        assert set(patch(layer).left_alone.values()) == {"it is already patched"}
        assert not layer(*inputs)[0].requires_grad
    layer(*inputs)
    assert len(launched) == 1


@pytest.mark.parametrize("table_shape", [(2, 1, 16), (2, 5, 1), (1, 16)])
def test_tables_that_the_kernel_cannot_take_go_to_the_model(layer_that_calls, device, launched, table_shape):
    layer = layer_that_calls("llama", "apply_rotary_pos_emb(q, k, cos, sin)")
    inputs = random_inputs(BHTD, table_shape, device)
    expected = layer(*inputs)
    change = patch(layer)
    assert_same_bits(layer(*inputs), expected)
    assert change.patched and not launched and not change.ran
