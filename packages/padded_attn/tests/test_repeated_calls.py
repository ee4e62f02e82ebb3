"""A call that repeats an earlier one's layouts and options does nothing but launch, and no other call does."""

from functools import partial, wraps

import pytest
import torch

from kernel_shared import assert_close, testing
from kernel_shared.repeated_calls import assert_every_parameter_counts
from kernel_shared.testing import assert_same_bits, output_and_grads, recorded_preparations
from padded_attn import packed_attention, padded_attention, reference
from padded_attn._attention.call import attend
from padded_attn._attention.inputs import Inputs, Options


def seeded(function):
    @wraps(function)
    def call(**arguments):
        torch.manual_seed(0)
        return function(**arguments)

    return call


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.usefixtures("kernels")
def test_every_parameter_counts(device, make_inputs, make_options, training):
    first, second = ([x.requires_grad_(training) for x in make_inputs(keys=20)] for _ in range(2))
    masks = [torch.arange(20, device=device)[None] % step > 0 for step in (3, 4)]
    arguments = dict(zip("qkv", first, strict=True), key_mask=masks[0], scale=0.1)
    changes = dict(zip("qkv", second, strict=True), key_mask=masks[1], query_mask=masks[0])
    changes |= make_options(("causal", "window", "segment_ids", "softcap", "sinks", "bias", "dropout_p"), *first[:2])
    assert_every_parameter_counts(seeded(padded_attention), arguments, changes | {"scale": 0.9, "return_lse": True})


def test_every_parameter_of_a_packed_call_counts(device, make_inputs):
    def setting(split, causal, scale, window, softcap, dropout_p):
        tensors = dict(zip("qkv", (x[0].requires_grad_() for x in make_inputs(keys=20)), strict=True))
        tensors |= {f"cu_seqlens_{side}": torch.tensor([0, split, 20], device=device) for side in "qk"}
        options = {"causal": causal, "scale": scale, "window": window, "softcap": softcap, "dropout_p": dropout_p}
        return tensors | options | {"sinks": torch.randn(2, device=device), "return_lse": causal}

    settings = setting(8, False, 0.1, (5, 2), 2.0, 0.1), setting(11, True, 0.9, (4, 2), 3.0, 0.4)
    assert_every_parameter_counts(seeded(packed_attention), *settings)


@pytest.mark.parametrize("mask_shape", [(2, 40), (2, 1, 1, 40)])
def test_repeated_calls_see_new_tensors_and_layouts(device, make_inputs, mask_shape):
    with recorded_preparations() as prepared:
        for layout in (torch.clone, torch.clone, testing.scrambled, testing.scrambled, torch.clone):
            inputs, mask = make_inputs(2, 40), torch.rand(mask_shape, device=device) > 0.2
            actual = padded_attention(*map(layout, inputs), layout(mask), return_lse=True)
            expected = reference.padded_attention(*(x.double() for x in inputs), mask, return_lse=True)
            for got, wanted in zip(actual, expected, strict=True):
                assert_close(got, wanted)
    assert len(prepared) == 2
    with pytest.raises(TypeError, match="causal must be a bool"):
        padded_attention(*inputs, mask, causal=0, return_lse=True)
    by_reference = padded_attention(*inputs, mask, return_lse=True, backend="reference")
    assert_same_bits(by_reference, reference.padded_attention(*inputs, mask, return_lse=True))
    assert padded_attention(inputs[0].requires_grad_(), *inputs[1:], mask, return_lse=True)[0].grad_fn


@pytest.mark.usefixtures("kernels", "nothing_is_brief")
def test_training_under_autocast_is_prepared_once_and_lists_the_masks_once(device, make_inputs, make_mask, launched):
    inputs, mask = make_inputs(keys=140, heads=(1, 1), dtype=torch.float32), make_mask(140, [(3, 135)])

    def step():
        with torch.autocast(device.type, torch.float16):
            return output_and_grads(lambda *x: padded_attention(*x, mask, query_mask=mask), inputs, inputs[0])

    first = step()
    assert launched.count("tile_lists_kernel") == 1
    with recorded_preparations() as prepared:
        assert_same_bits(step(), first)
    assert not prepared


@pytest.mark.usefixtures("kernels", "nothing_is_brief")
def test_a_graph_that_is_kept_gives_its_gradients_again(make_inputs, make_mask):
    inputs = [x.requires_grad_() for x in make_inputs(2, 140, (2, 2))]
    out = padded_attention(*inputs, make_mask(140, [(0, 140)], [(9, 99)]))
    first, second = (torch.autograd.grad(out, inputs, out.detach(), retain_graph=True) for _ in range(2))
    assert all(gradient.isfinite().all() for gradient in first)
    assert_same_bits(second, first)


@pytest.mark.parametrize("wrap", [lambda function: function, testing.compiled])
def test_heads_first_is_a_transpose_even_where_the_shapes_agree(make_inputs, wrap):
    inputs = make_inputs(keys=4, heads=(4, 4))
    function = wrap(lambda options, *x: attend(Inputs(*x), options)[0])
    for heads_first in (False, True):
        actual = output_and_grads(partial(function, Options(True, 0.1, heads_first=heads_first)), inputs, inputs[0])
        axis = 1 + heads_first
        expected = output_and_grads(
            lambda *x, axis=axis: padded_attention(*(each.transpose(1, axis) for each in x), causal=True, scale=0.1),
            inputs,
            inputs[0],
        )
        assert_same_bits(actual, expected)
