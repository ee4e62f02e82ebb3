"""`triangle_attention` means what cuEquivariance's does, and patched models compute what their own layers do.

The tests of the models' layers are skipped unless boltz, protenix or openfold3 can be imported.
"""

import inspect
import sys
from types import ModuleType

import pytest
import torch

from fused_softmax.integrations import cuequivariance as integration
from fused_softmax.integrations._patching import Patch
from fused_softmax.integrations.cuequivariance import triangle_attention
from kernel_shared import assert_close
from kernel_shared.testing import compiled, output_and_grads

HEADS, HEAD_SIZE, PAIR_DIM, SCALE = 2, 8, 8, 0.3


@pytest.fixture(autouse=True)
def unpatched_afterwards():
    yield
    for model in ("boltz", "protenix", "openfold3"):
        getattr(integration, f"unpatch_{model}")()


def attention_inputs(device, rows, bias_rows=1):
    """q, k, v and the pair bias as views of projections, and a mask whose first row is empty."""
    tokens = [torch.randn(*rows, n, HEADS, HEAD_SIZE, device=device).transpose(-2, -3) for n in (5, 7, 7)]
    bias = torch.randn(*rows[:-1], bias_rows, 5, 7, HEADS, device=device).movedim(-1, -3)
    mask = torch.rand(*rows, 1, 1, 7, device=device) < 0.7
    mask[..., 0, :, :, :] = False
    return [*tokens, bias], mask


def formula(q, k, v, bias, mask, scale=SCALE):
    """As cuEquivariance documents it."""
    return (scale * q @ k.mT + bias).where(mask, -1e9).softmax(-1) @ v


def check(function, expected_function, inputs):
    grad = torch.randn_like(expected_function(*inputs))
    expected = output_and_grads(expected_function, [x.double() for x in inputs], grad)
    for got, wanted in zip(output_and_grads(function, inputs, grad), expected, strict=True):
        assert_close(got, wanted, rms=1e-5)


def test_the_signature_is_cuequivariances():
    parameters = inspect.signature(triangle_attention).parameters
    assert list(parameters) == ["q", "k", "v", "bias", "mask", "scale", "return_aux", "kv_lengths"]


@pytest.mark.parametrize("rows", [(2,), (1, 2)], ids=["rank 4", "rank 5"])
def test_the_result_has_five_axes(device, rows):
    inputs, mask = attention_inputs(device, rows)
    check(
        lambda *tensors: triangle_attention(*tensors, mask=mask, scale=SCALE),
        lambda *tensors: formula(*tensors, mask).view(-1, rows[-1], HEADS, 5, HEAD_SIZE),
        inputs,
    )


def test_the_defaults_and_ranks_that_differ(device):
    (q, k, v, bias), mask = attention_inputs(device, (1, 2))
    expected = formula(q, k, v, bias, torch.ones_like(mask), HEAD_SIZE**-0.5)
    assert_close(triangle_attention(q[0], k, v, bias[0, 0]), expected, rms=1e-5)


@pytest.mark.parametrize(("dtype", "rows"), [(torch.int32, (1, 3)), (torch.int64, (3,))])
def test_kv_lengths_are_clamped_and_an_empty_row_gives_zeros(device, dtype, rows):
    inputs, _ = attention_inputs(device, (1, 3))
    lengths = torch.tensor([4, 0, 9], dtype=dtype, device=device).view(*rows, 1, 1, 1)
    check(
        lambda *tensors: triangle_attention(*tensors, scale=SCALE, kv_lengths=lengths),
        lambda *tensors: formula(*tensors, torch.arange(7, device=device) < lengths) * (lengths > 0),
        inputs,
    )


def test_refusals_name_the_argument(device):
    inputs, mask = attention_inputs(device, (1, 3))
    lengths = torch.ones(1, 3, 1, 1, 1, dtype=torch.int32, device=device)
    for options, error, message in [
        ({"return_aux": True}, NotImplementedError, "return_aux"),
        ({"mask": mask, "kv_lengths": lengths}, ValueError, "mask or kv_lengths"),
        ({"kv_lengths": lengths.float()}, TypeError, "kv_lengths"),
        ({"kv_lengths": lengths.view(1, 3)}, ValueError, "kv_lengths"),
        ({"mask": mask[..., :3]}, ValueError, "mask"),
        ({"mask": mask[None]}, ValueError, r"mask must have shape .* = \[1, 3, 7\] or .* = \[1, 3, 1, 1, 7\]"),
    ]:
        with pytest.raises(error, match=message):
            triangle_attention(*inputs, **options)


def as_boltz_calls(q, k, v, bias, mask):
    return integration._boltz_attention(q, k, v, tri_bias=bias, mask=mask, scale=SCALE)


def as_protenix_calls(q, k, v, bias, mask):
    return integration._protenix_attention(q, k, v, bias, mask, SCALE)[0]


def as_openfold3_calls(q, k, v, bias, mask):
    return integration._openfold3_attention(q, k, v, [1e9 * (mask.float() - 1), bias], scale=SCALE).transpose(-2, -3)


@pytest.mark.parametrize(
    ("call", "rows", "bias_rows"),
    [
        pytest.param(as_boltz_calls, (1, 2), 1, id="boltz"),
        pytest.param(as_protenix_calls, (2,), 1, id="protenix"),
        pytest.param(as_protenix_calls, (2, 2), 1, id="protenix, a batch"),
        pytest.param(as_protenix_calls, (2,), 2, id="protenix, a chunk of a batch"),
        pytest.param(as_openfold3_calls, (2,), 1, id="openfold3, a chunk"),
        pytest.param(as_openfold3_calls, (2,), 2, id="openfold3, a chunk of a batch"),
        pytest.param(as_openfold3_calls, (1, 2), 1, id="openfold3"),
        pytest.param(as_openfold3_calls, (1, 2, 2), 1, id="openfold3, templates"),
    ],
)
def test_each_models_call(device, call, rows, bias_rows):
    inputs, mask = attention_inputs(device, rows, bias_rows)
    check(lambda *tensors: call(*tensors, mask), lambda *tensors: formula(*tensors, mask), inputs)


@pytest.fixture
def host(monkeypatch):
    class Layer:
        def forward(self, x, mask=None, fast=False):
            return x, mask, fast

    module = ModuleType("host")
    module.Layer, module.kernel = Layer, lambda q: q
    monkeypatch.setitem(sys.modules, "host", module)
    return module


def test_an_override_wins_however_the_argument_is_passed(host):
    patch, layer = Patch("host"), host.Layer()
    patch.apply(patch.overriding("host:Layer.forward", fast=lambda arguments: arguments["x"] > 0))
    assert layer.forward(1) == layer.forward(1, None, False) == layer.forward(fast=False, x=1) == (1, None, True)
    assert layer.forward(0, 2, True) == (0, 2, False)


def test_an_override_does_not_break_a_graph(host):
    patch, layer, x = Patch("host"), host.Layer(), torch.ones(2)
    patch.apply(patch.overriding("host:Layer.forward", fast=True))
    assert compiled(lambda x: layer.forward(x, fast=False)[2])(x) is True


def test_one_undo_removes_any_number_of_patches_and_what_they_added(host):
    patch, before = Patch("host"), (dict(vars(host)), host.Layer.forward)
    for _ in range(2):
        functions = {"host:kernel": lambda q: -q, **patch.overriding("host:Layer.forward", fast=True)}
        patch.apply(functions, {"host:is_installed": True})
    assert (host.kernel(1), host.is_installed, host.Layer.forward.__wrapped__) == (-1, True, before[1])
    patch.undo()
    assert (vars(host), host.Layer.forward) == before


def test_an_unknown_version_patches_nothing(host):
    patch, before = Patch("host"), dict(vars(host))
    with pytest.raises(RuntimeError, match="host:renamed does not exist"):
        patch.apply({"host:kernel": lambda q: -q, "host:renamed": lambda q: -q})
    with pytest.raises(RuntimeError, match=r"Layer\.forward must take \['quick'\]"):
        patch.overriding("host:Layer.forward", quick=True)
    assert vars(host) == before


@pytest.fixture
def imported(monkeypatch):
    monkeypatch.setenv("LAYERNORM_TYPE", "torch")  # Otherwise importing Protenix builds a CUDA extension.
    return pytest.importorskip


def randomised(module, device):
    """Output projections start at zero, which would hide any fault in the attention."""
    for parameter in module.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
        else:
            torch.nn.init.uniform_(parameter, 0.5, 1)
    return module.to(device).eval()


def padded_pairs(device, batch, size):
    """The pair state, and its mask. Every protein is padded, each by another amount, and so has empty rows."""
    lengths = size - 1 - torch.arange(torch.Size(batch).numel(), device=device).view(*batch, 1)
    real = (torch.arange(size, device=device) < lengths).float()
    return torch.randn(*batch, size, size, PAIR_DIM, device=device), real[..., None] * real[..., None, :]


def check_patched(model, layer, pair, mask, launched, call, patched_call=None):
    """The loss leaves out the padding, since plain PyTorch gives q, k and the bias a gradient from empty rows."""
    grad, leaves = torch.randn_like(pair) * mask[..., None], [pair.requires_grad_(), *layer.parameters()]

    def results(call):
        output = call()
        of_pair, *of_parameters = torch.autograd.grad(output, leaves, grad, materialize_grads=True)
        return output, of_pair, torch.cat([each.flatten() for each in of_parameters])

    expected = results(call)
    getattr(integration, f"patch_{model}")()
    for got, wanted in zip(results(patched_call or call), expected, strict=True):
        assert_close(got, wanted, rms=1e-4)
    launches = launched.count("attend_kernel")
    getattr(integration, f"unpatch_{model}")()
    call()
    assert launched.count("attend_kernel") == launches
    return launches


LAYERS = {
    "boltz": "boltz.model.layers.triangular_attention.attention",
    "protenix": "protenix.model.triangular.triangular",
    "openfold3": "openfold3.core.model.layers.triangular_attention",
}


@pytest.mark.parametrize(
    ("model", "batch", "size", "starting", "options", "launches"),
    [
        ("boltz", (2,), 4, True, {}, 1),
        ("boltz", (), 5, False, {"chunk_size": 2}, 1),
        ("protenix", (), 17, False, {"chunk_size": 9}, 2),
        ("protenix", (2,), 17, True, {}, 1),
        ("protenix", (), 16, True, {}, 0),
        ("openfold3", (2,), 4, False, {"transpose_bias": True}, 1),
        ("openfold3", (1,), 5, True, {"chunk_size": 3, "use_lma": True}, 2),
        ("openfold3", (2,), 4, True, {"chunk_size": 6}, 2),
        ("openfold3", (1, 2), 4, True, {}, 1),
    ],
)
def test_a_models_own_layer(device, imported, launched, model, batch, size, starting, options, launches):
    layer = randomised(imported(LAYERS[model]).TriangleAttention(PAIR_DIM, HEAD_SIZE, HEADS, starting), device)
    pair, mask = padded_pairs(device, batch, size)
    assert check_patched(model, layer, pair, mask, launched, lambda: layer(pair, mask, **options)) == launches


def test_openfold3s_templates_may_share_a_mask(device, imported, launched):
    layer = randomised(imported(LAYERS["openfold3"]).TriangleAttention(PAIR_DIM, HEAD_SIZE, HEADS), device)
    pair, mask = padded_pairs(device, (2, 2), 4)
    assert check_patched("openfold3", layer, pair, mask[:, :1], launched, lambda: layer(pair, mask[:, :1]))


def boltz_block(imported):
    block = imported("boltz.model.layers.pairformer").PairformerNoSeqLayer(PAIR_DIM, 0, HEAD_SIZE, HEADS)
    return block, block, {"use_kernels": True}


def protenix_block(imported):
    sizes = {"c_z": PAIR_DIM, "c_hidden_mul": PAIR_DIM, "c_hidden_pair_att": HEAD_SIZE, "no_heads_pair": 1}
    block = imported("protenix.model.modules.pairformer").PairformerBlock(c_s=0, **sizes)
    settings = {"triangle_attention": "cuequivariance", "triangle_multiplicative": "cuequivariance"}
    return block, lambda *inputs, **options: block(None, *inputs, **options)[1], settings


def openfold3_block(imported):
    blocks = imported("openfold3.core.model.latent.base_blocks")
    block = blocks.PairBlock(PAIR_DIM, PAIR_DIM, HEAD_SIZE, HEADS, "swiglu", 1, 0, False, 1e9)
    return block, block, {"use_cueq_triangle_kernels": True}


@pytest.mark.parametrize(
    ("model", "make", "size"),
    [("boltz", boltz_block, 3), ("protenix", protenix_block, 17), ("openfold3", openfold3_block, 3)],
)
def test_a_block_that_asks_for_cuequivariance_runs_without_it(
    device, imported, launched, monkeypatch, model, make, size
):
    block, call, settings = make(imported)
    monkeypatch.setitem(sys.modules, "cuequivariance_ops_torch", None)
    pair, mask = padded_pairs(device, (1,), size)
    calls = lambda: call(pair, mask), lambda: call(pair, mask, **settings)
    assert check_patched(model, randomised(block, device), pair, mask, launched, *calls) == 2


def test_an_installed_cuequivariance_keeps_triangle_multiplication(imported, monkeypatch):
    layer = imported("boltz.model.layers.triangular_mult").TriangleMultiplicationOutgoing
    before = layer.forward
    monkeypatch.setattr(integration, "_has_cuequivariance", lambda: True)
    integration.patch_boltz()
    assert layer.forward is before
