"""A patched ESMFold computes what transformers' own does, through the kernel."""

import copy

import pytest
import torch

from fused_softmax import pair_bias_attention
from fused_softmax.integrations import transformers as integration
from fused_softmax.integrations.transformers import patch_esmfold, unpatch_esmfold
from kernel_shared import assert_close
from kernel_shared.testing import peak_bytes, recorded_preparations

esmfold = pytest.importorskip("transformers.models.esm.modeling_esmfold")
configuration = pytest.importorskip("transformers.models.esm.configuration_esm")

SEQUENCE_DIM, PAIR_DIM = 16, 8


@pytest.fixture(autouse=True)
def unpatched_afterwards():
    yield
    unpatch_esmfold()


def randomised(module, device):
    """ESMFold's output projections start at zero, which would hide any fault in the attention."""
    for parameter in module.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
        else:
            torch.nn.init.uniform_(parameter, 0.5, 1)
    return module.to(device).eval()


def trunk_config(chunk_size=None):
    structure = {"sequence_dim": 8, "pairwise_dim": 8, "ipa_dim": 4, "resnet_dim": 8, "num_blocks": 1}
    return configuration.TrunkConfig(
        num_blocks=1,
        sequence_state_dim=SEQUENCE_DIM,
        pairwise_state_dim=PAIR_DIM,
        sequence_head_width=8,
        pairwise_head_width=4,
        chunk_size=chunk_size,
        structure_module=structure,
    )


def proteins(device, lengths):
    """The sequence state, the pair state and the padding mask."""
    batch, size = len(lengths), max(lengths)
    mask = torch.arange(size, device=device) < torch.tensor(lengths, device=device)[:, None]
    states = (torch.randn(batch, *shape, device=device) for shape in ((size, SEQUENCE_DIM), (size, size, PAIR_DIM)))
    return *states, mask.long()


def without_padding(pair, mask):
    """Empty rows give no gradient to q, k or the bias, which differs from transformers only if a loss reads them."""
    return pair * (mask[:, :, None] * mask[:, None, :])[..., None].to(pair.dtype)


def outputs_and_gradients(module, call, *inputs):
    """The outputs, then the inputs' gradients, then all the parameters' gradients as one vector."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = call(module, *leaves)
    loss = sum((out * torch.arange(out.numel(), device=out.device).view(out.shape).cos()).sum() for out in outputs)
    gradients = torch.autograd.grad(loss, [*leaves, *module.parameters()], materialize_grads=True)
    return [*outputs, *gradients[: len(leaves)], torch.cat([each.flatten() for each in gradients[len(leaves) :]])]


@pytest.mark.parametrize(
    ("lengths", "chunk_size", "fused", "stored"), [((4, 3), None, 2, 1), ((3,), 2, 4, 1), ((4, 3), 5, 0, 5)]
)
def test_a_trunk_gives_the_same_outputs_and_gradients(device, launched, lengths, chunk_size, fused, stored):
    trunk = randomised(esmfold.EsmFoldingTrunk(trunk_config(chunk_size)), device)
    *states, mask = proteins(device, lengths)
    residues, positions = torch.randint_like(mask, 20), torch.arange(max(lengths), device=device).expand_as(mask)

    def fold(trunk, sequence, pair):
        structure = trunk(sequence, pair, residues, positions, mask, no_recycles=0)
        real = mask[..., None]
        return [
            structure["s_s"] * real,
            without_padding(structure["s_z"], mask),
            structure["positions"] * real[..., None],
        ]

    expected = outputs_and_gradients(trunk, fold, *states)
    patch_esmfold()
    for got, wanted in zip(outputs_and_gradients(trunk, fold, *states), expected, strict=True):
        assert_close(got, wanted, rms=1e-4)
    assert launched.count("attend_kernel") == fused
    assert launched.count("forward_kernel") == stored


@pytest.mark.parametrize("autocast", [False, True])
def test_a_block_in_bfloat16_is_as_accurate_as_before(device, autocast):
    block = randomised(esmfold.EsmFoldTriangularSelfAttentionBlock(trunk_config()), device)
    *states, mask = proteins(device, (3, 2))

    def run(dtype, autocast=False):
        def call(block, *states):
            with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
                sequence, pair = block(*states, mask=mask.to(dtype))
            return sequence, without_padding(pair, mask)

        return outputs_and_gradients(copy.deepcopy(block).to(dtype), call, *(state.to(dtype) for state in states))

    dtype = torch.float32 if autocast else torch.bfloat16
    exact, before = run(torch.float32), run(dtype, autocast)
    patch_esmfold()
    for got, plain, wanted in zip(run(dtype, autocast), before, exact, strict=True):
        assert got.dtype == plain.dtype
        assert_close(got, wanted, eager=plain)


@torch.no_grad()
def test_inference_agrees_on_the_padding_too(device):
    block = randomised(esmfold.EsmFoldTriangularSelfAttentionBlock(trunk_config()), device)
    inputs = proteins(device, (3, 2))
    expected = block(*inputs)
    patch_esmfold()
    for got, wanted in zip(block(*inputs), expected, strict=True):
        assert_close(got, wanted, rms=1e-5)


@pytest.mark.parametrize("needs_grad", [False, True])
def test_stored_logits_are_overwritten_unless_a_gradient_is_needed(device, launches, needs_grad):
    attention = randomised(esmfold.EsmFoldSelfAttention(16, 2, 8), device).requires_grad_(needs_grad)
    patch_esmfold()
    attention(torch.randn(2, 7, 16, device=device))
    ((logits, weights, *_),) = launches
    assert (logits == weights) != needs_grad


@pytest.mark.parametrize(("starting", "chunk_size"), [(True, 2), (False, None)])
@torch.no_grad()
def test_triangle_attention_passes_its_projections_uncopied(device, monkeypatch, starting, chunk_size):
    attention = randomised(esmfold.EsmFoldTriangleAttention(PAIR_DIM, 4, 2, starting), device)
    pair, mask = torch.randn(1, 3, 3, PAIR_DIM, device=device), torch.ones(1, 3, 3, device=device).tril(-1)
    expected, projected, passed = attention(pair, mask, chunk_size), [], []
    for linear in (attention.mha.linear_q, attention.mha.linear_k, attention.mha.linear_v):
        linear.register_forward_hook(lambda _, __, output: projected.append(output))

    def noting(*arguments):
        passed.extend(arguments[:3])
        return pair_bias_attention(*arguments)

    monkeypatch.setattr(integration, "pair_bias_attention", noting)
    patch_esmfold()
    assert_close(attention(pair, mask, chunk_size), expected, rms=1e-5)
    assert [x.data_ptr() for x in passed] == [x.data_ptr() for x in projected]


PAIR, ROWS = (1, 2, 5, 7), (3, 1, 1, 7)


@pytest.mark.parametrize(
    ("shapes", "constants", "head_size", "is_fused"),
    [
        pytest.param([PAIR], [ROWS], 4, True, id="mask bias last"),
        pytest.param([(5, 7)], [(7,)], 4, True, id="low ranks"),
        pytest.param([], [ROWS], 4, True, id="mask bias alone"),
        pytest.param([ROWS, PAIR], [], 4, False, id="learned mask bias"),
        pytest.param([PAIR, PAIR], [], 4, False, id="two pair biases"),
        pytest.param([], [ROWS, ROWS], 4, False, id="two mask biases"),
        pytest.param([], [(3, 2, 5, 7)], 4, False, id="a pair bias for each row"),
        pytest.param([PAIR], [(3, 1, 5, 1)], 4, False, id="a mask of queries"),
        pytest.param([PAIR], [], 129, False, id="wide heads"),
    ],
)
def test_what_pair_bias_attention_cannot_take_stores_its_logits(
    device, launched, shapes, constants, head_size, is_fused
):
    attention = randomised(esmfold.EsmFoldAttention(8, 8, 8, head_size, 2), device)
    inputs = [torch.randn(shape, device=device) for shape in [(3, 5, 8), (3, 7, 8), *shapes]]
    constants = [torch.randn(shape, device=device) for shape in constants]

    def call(attention, queries, keys, *biases):
        return [attention(queries, keys, [*biases, *constants])]

    expected = outputs_and_gradients(attention, call, *inputs)
    patch_esmfold()
    for got, wanted in zip(outputs_and_gradients(attention, call, *inputs), expected, strict=True):
        assert_close(got, wanted, rms=1e-5)
    assert ("attend_kernel" in launched, "forward_kernel" in launched) == (is_fused, not is_fused)


@pytest.mark.parametrize("count", [0, 3])
def test_any_number_of_biases(device, count):
    attention = randomised(esmfold.EsmFoldAttention(8, 8, 8, 4, 2), device)
    inputs = [torch.randn(shape, device=device) for shape in [(3, 5, 8), (3, 7, 8), *[(2, 5, 7)] * count]]

    def call(attention, queries, keys, *biases):
        return [attention(queries, keys, list(biases) or None)]

    expected = outputs_and_gradients(attention, call, *inputs)
    patch_esmfold()
    for got, wanted in zip(outputs_and_gradients(attention, call, *inputs), expected, strict=True):
        assert_close(got, wanted, rms=1e-5)


@pytest.mark.parametrize("gating", [False, True])
@pytest.mark.parametrize("batches", [((), ()), ((2, 1), (3,))], ids=["none", "broadcast"])
def test_any_batch_axes(device, gating, batches):
    attention = randomised(esmfold.EsmFoldAttention(8, 8, 8, 4, 2, gating), device)
    inputs = [torch.randn(*batch, length, 8, device=device) for batch, length in zip(batches, (5, 7), strict=True)]

    def call(attention, queries, keys):
        return [attention(queries, keys)]

    expected = outputs_and_gradients(attention, call, *inputs)
    patch_esmfold()
    for got, wanted in zip(outputs_and_gradients(attention, call, *inputs), expected, strict=True):
        assert_close(got, wanted, rms=1e-5)


def test_a_repeated_training_step_prepares_nothing(device):
    block = randomised(esmfold.EsmFoldTriangularSelfAttentionBlock(trunk_config()), device)
    *states, mask = proteins(device, (2,))
    patch_esmfold()
    for is_first in (True, False):
        with recorded_preparations() as prepared, torch.autocast(device.type, torch.bfloat16):
            outputs_and_gradients(block, lambda block, *states: block(*states, mask=mask), *states)
        assert bool(prepared) == is_first


def test_sequence_attention_returns_its_weights(device):
    attention = randomised(esmfold.EsmFoldSelfAttention(16, 2, 8), device)
    x = torch.randn(2, 7, 16, device=device)
    expected = attention(x)
    patch_esmfold()
    for got, wanted in zip(attention(x), expected, strict=True):
        assert_close(got, wanted, rms=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"use_lma": True, "use_flash": True},
        {"use_flash": True, "biases": []},
        {"use_lma": True, "lma_q_chunk_size": None},
    ],
)
def test_options_that_transformers_refuses_stay_refused(options):
    attention, x = esmfold.EsmFoldAttention(8, 8, 8, 4, 2), torch.zeros(3, 8)
    for prepare in (unpatch_esmfold, patch_esmfold):
        prepare()
        with pytest.raises(ValueError, match=r"use_|at most one"):
            attention(x, x, **options)


def forwards():
    return [esmfold.EsmFoldAttention.forward, esmfold.EsmFoldSelfAttention.forward]


def test_one_unpatch_undoes_any_number_of_patches():
    originals = forwards()
    patch_esmfold()
    patch_esmfold()
    assert not set(forwards()) & set(originals)
    unpatch_esmfold()
    assert forwards() == originals


def test_an_unknown_signature_patches_nothing(monkeypatch):
    monkeypatch.setattr(esmfold.EsmFoldSelfAttention, "forward", lambda self, x, window: x)
    before = forwards()
    with pytest.raises(RuntimeError, match=r"EsmFoldSelfAttention\.forward must take .*window"):
        patch_esmfold()
    assert forwards() == before


@pytest.mark.gpu
@torch.no_grad()
def test_triangle_attention_holds_no_logits(device):
    attention = randomised(esmfold.EsmFoldTriangleAttention(PAIR_DIM, 4, 2), device)
    pair, logit_bytes = torch.randn(1, 256, 256, PAIR_DIM, device=device), 2 * 256**3 * 4
    attention(pair)  # cuBLAS allocates its workspace once.
    assert peak_bytes(lambda: attention(pair)) > 2 * logit_bytes
    patch_esmfold()
    assert peak_bytes(lambda: attention(pair)) < 0.25 * logit_bytes
