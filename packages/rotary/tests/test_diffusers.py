"""A patched diffusers model runs the kernel and gives the same results."""

import copy

import pytest
import torch

from kernel_shared import assert_close
from kernel_shared.testing import assert_same_bits
from rotary.integrations.diffusers import patch

diffusers = pytest.importorskip("diffusers")

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "in_channels": 4}
AXES = (4, 6, 6)


def flux():
    sizes = {"num_single_layers": 1, "joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": AXES}
    inputs = {"hidden_states": torch.randn(2, 6, 4), "pooled_projections": torch.randn(2, 8)}
    inputs |= {"img_ids": torch.randint(9, (6, 3)), "txt_ids": torch.randint(9, (3, 3))}
    return diffusers.FluxTransformer2DModel(**HEADS | sizes), inputs


def qwen_image():
    sizes = {"out_channels": 1, "joint_attention_dim": 8, "axes_dims_rope": AXES}
    inputs = {"hidden_states": torch.randn(2, 6, 4), "img_shapes": [[(1, 2, 3)]] * 2}
    return diffusers.QwenImageTransformer2DModel(**HEADS | sizes), inputs


def wan():
    model = diffusers.WanTransformer3DModel(**HEADS, out_channels=4, text_dim=8, freq_dim=8, ffn_dim=8)
    return model, {"hidden_states": torch.randn(2, 4, 2, 4, 4)}


def hunyuan_video():
    sizes = {"num_single_layers": 1, "num_refiner_layers": 1, "text_embed_dim": 8, "pooled_projection_dim": 8}
    model = diffusers.HunyuanVideoTransformer3DModel(**HEADS | sizes, rope_axes_dim=AXES, guidance_embeds=False)
    inputs = {"hidden_states": torch.randn(2, 4, 2, 4, 4), "pooled_projections": torch.randn(2, 8)}
    return model, inputs | {"encoder_attention_mask": torch.ones(2, 3, dtype=torch.bool)}


DOUBLE, SINGLE = "transformer_blocks.0.attn", "single_transformer_blocks.0.attn"
# The layers that rotate, and those of them whose norms can be fused.
LAYERS = {
    flux: ({DOUBLE, SINGLE}, {DOUBLE, SINGLE}),
    qwen_image: ({DOUBLE}, {DOUBLE}),
    wan: ({"blocks.0.attn1"}, set()),
    hunyuan_video: ({DOUBLE, SINGLE}, {DOUBLE}),
}


def build(family, device, dtype=torch.float32):
    model, inputs = family()
    inputs |= {"encoder_hidden_states": torch.randn(2, 3, 8), "timestep": torch.tensor([1, 2])}
    for name, weight in model.named_parameters():
        if "attn" in name and "norm" in name:
            weight.data.uniform_(1, 2)  # This makes attention sharp, so that a wrong rotation shows.
    for name, x in inputs.items():
        if isinstance(x, torch.Tensor):
            inputs[name] = x.to(device, dtype if x.is_floating_point() else x.dtype)
    return torch.nn.Module.to(model, device, dtype), inputs


def train_step(model, inputs):
    out = model(**inputs).sample
    weights = [x for name, x in model.named_parameters() if name.endswith(("_q.weight", "_k.weight"))]
    return [out, *torch.autograd.grad(out, weights, out.detach().cos())]


@pytest.mark.parametrize("fuse_norm", [False, True])
@pytest.mark.parametrize("family", LAYERS)
def test_outputs_and_gradients(device, launched, family, fuse_norm):
    model, inputs = build(family, device)
    expected, change = train_step(model, inputs), patch(model, fuse_norm=fuse_norm)
    for got, wanted in zip(train_step(model, inputs), expected, strict=True):
        assert_close(got, wanted, rms=1e-5)
    rotating, fusing = LAYERS[family]
    assert (change.ran, change.fused) == (rotating, fusing if fuse_norm else set())
    assert change.patched.keys() - change.conditional.keys() <= rotating and not change.left_alone
    assert "rotate_kernel" in launched and ("norm_backward_kernel" in launched) == bool(change.fused)


@pytest.mark.parametrize("family", [flux, wan, hunyuan_video])
@torch.no_grad()
def test_bfloat16_keeps_its_bits(device, family):
    model, inputs = build(family, device, torch.bfloat16)
    expected, change = model(**inputs).sample, patch(model)
    assert_same_bits(model(**inputs).sample, expected)
    assert change.ran == LAYERS[family][0]


@torch.no_grad()
def test_only_this_model_changes_and_undo_restores_it(device, launched):
    (model, inputs), (other, _) = build(flux, device), build(flux, device)
    processor = type(model.attn_processors[f"{DOUBLE}.processor"])()
    for each in (model, other):
        each.set_attn_processor(processor)
    with patch(model):
        assert set(patch(model).left_alone.values()) == {"it is already patched"}
        other(**inputs)
        assert not launched
        copy.deepcopy(model)(**inputs)
        assert len(launched) == 4
        model.get_submodule(DOUBLE).set_attention_backend("_native_math")
    model(**inputs)
    assert len(launched) == 4 and all(x is processor for x in model.attn_processors.values())
    assert processor._attention_backend == "_native_math"


@torch.no_grad()
def test_undo_keeps_a_processor_that_was_set_later(device, launched):
    model, inputs = build(flux, device)
    processor = type(model.attn_processors[f"{DOUBLE}.processor"])()
    with patch(model):
        model.set_attn_processor(processor)
    model(**inputs)
    assert not launched and all(x is processor for x in model.attn_processors.values())


@pytest.mark.parametrize(("family", "fuse_norm"), [(flux, True), (wan, False), (hunyuan_video, False)])
@torch.no_grad()
def test_compiled_blocks_share_a_graph(device, family, fuse_norm):
    model, inputs = build(family, device)
    blocks = model.blocks if family is wan else model.transformer_blocks
    blocks.extend([copy.deepcopy(blocks[0]) for _ in range(2)])
    expected, graphs = model(**inputs).sample, []
    patch(blocks, fuse_norm=fuse_norm)
    torch.compiler.reset()

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    for block in blocks[1:]:
        block.compile(backend=backend, fullgraph=True)
    assert_close(model(**inputs).sample, expected, rms=1e-5)
    assert len(graphs) == 1 and ("rotary.norm_and_rotate" if fuse_norm else "rotary.rotate") in graphs[0]
