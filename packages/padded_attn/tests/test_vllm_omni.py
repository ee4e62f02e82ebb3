"""The vllm-omni backend. The tests that use `host` need vllm-omni's files, but not vLLM: install it with --no-deps."""

import dataclasses
import importlib
import importlib.util
import inspect
import logging
import pkgutil
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch

from kernel_shared import assert_close, testing
from padded_attn import AttentionMetadata, SDPAImpl
from padded_attn.integrations.vllm_omni import PaddedAttentionImpl, register

# What vllm-omni's attention layer passes to every backend.
LAYER = {"num_heads": 2, "head_size": 32, "softmax_scale": 0.3, "causal": False, "num_kv_heads": 1, "qkv_layout": None}
LAYER |= {"prefix": "blocks.0.attn", "backend_kwargs": None, "role": "self", "backend_explicit": True}


def metadata(**fields):
    return SimpleNamespace(**{"attn_mask": None, "extra": {}, "full_attn_spans": None, "query_ranges": None} | fields)


def packing(boundaries, longest, device="cpu", **more):
    boundaries = torch.tensor(boundaries, dtype=torch.int32, device=device)
    return {"cu_seqlens_q": boundaries, "cu_seqlens_k": boundaries, "max_seqlen_k": longest, **more}


@pytest.fixture
def inputs(make_inputs):
    return make_inputs(batch=2, keys=12, sizes=(32, 32), dtype=torch.float32)


@pytest.fixture
def mask(make_mask):
    return make_mask(12, [(0, 3), (6, 12)], [(0, 10)])


@pytest.fixture
def packed_inputs(inputs):
    return [x[:1] for x in inputs]


def blocks(*shapes, device):
    return torch.block_diag(*(torch.ones(shape, dtype=torch.bool, device=device) for shape in shapes))[None, None]


def assert_attends_to(real_keys, inputs, attn_metadata, **layer):
    expected = SDPAImpl(**LAYER | layer).forward(*(x.double() for x in inputs), AttentionMetadata(real_keys))
    assert_close(PaddedAttentionImpl(**LAYER | layer).forward(*inputs, attn_metadata), expected)


def test_masks_hide_keys_only(inputs, mask):
    assert_attends_to(None, inputs, None)
    assert_attends_to(mask, inputs, metadata(attn_mask=mask, extra={"for_another_backend": 1}))
    assert_attends_to(mask, inputs, metadata(attn_mask=mask[:, None, None]))


@pytest.mark.parametrize("causal", [False, True])
def test_trailing_padding_given_as_a_length(inputs, mask, make_mask, causal):
    prefix = make_mask(12, [(0, 8)], [(0, 8)])
    assert_attends_to(prefix, inputs, metadata(extra=packing([0, 8, 12], 8, valid_kv_length=8)), causal=causal)
    assert_attends_to(prefix & mask, inputs, metadata(attn_mask=mask, extra={"valid_kv_length": 8}), causal=causal)


def test_a_2d_float_mask_holds_ones_and_zeros(inputs, mask):
    assert_attends_to(mask, inputs, metadata(attn_mask=mask.float()))


@pytest.mark.parametrize("hidden", [-10000.0, torch.finfo(torch.float32).min])
def test_additive_mask_for_each_head_as_in_ltx2(inputs, mask, hidden):
    additive = (~mask * hidden)[:, None, None].repeat(1, 2, 1, 1)
    assert_attends_to(mask, inputs, metadata(attn_mask=additive))


@pytest.mark.parametrize("additive", [pytest.param(False, id="HunyuanImage3"), pytest.param(True, id="HiDream-O1")])
@pytest.mark.parametrize("first_query", [0, 4])
def test_dense_mask_beside_its_spans(inputs, device, additive, first_query):
    visible = torch.ones(2, 1, 12, 12, dtype=torch.bool, device=device).tril()
    visible[0, :, 4:9, 4:9] = visible[1, :, 6:, 6:] = True
    # After the first step, the prompt's keys come from a cache and have no queries.
    inputs[0], visible = inputs[0][:, first_query:], visible[:, :, first_query:]
    given = ~visible * torch.finfo(torch.float32).min if additive else visible
    assert_attends_to(visible, inputs, metadata(attn_mask=given, full_attn_spans=[[(4, 9)], [(6, 12)]]))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("longest", "more"),
    [
        pytest.param(12, {}, id="OmniVoice"),
        pytest.param(8, {"valid_kv_length": 12}, id="MiniMax H3"),
        pytest.param(12, {"valid_kv_length": 12}, id="a loose bound"),
    ],
)
def test_packed_sequences(packed_inputs, device, causal, longest, more):
    extra = packing([0, 8, 12], longest, device, **more)
    assert_attends_to(blocks((8, 8), (4, 4), device=device), packed_inputs, metadata(extra=extra), causal=causal)


def test_packed_cross_attention(packed_inputs, device):
    extra = packing([0, 8, 12], 8, device) | {"cu_seqlens_q": torch.tensor([0, 3, 12], device=device)}
    assert_attends_to(blocks((3, 8), (9, 4), device=device), packed_inputs, metadata(extra=extra))


@pytest.mark.parametrize("causal", [False, True])
def test_packing_combines_with_masks(packed_inputs, mask, device, causal):
    extra, visible = packing([0, 4, 4, 10], 6, device), blocks((4, 4), (6, 6), (2, 2), device=device)
    visible[..., 10:] = False
    dense, prefix = torch.rand(1, 1, 12, 12, device=device) > 0.3, torch.arange(12, device=device) < 9
    for also_visible, fields in (
        (mask[:1], metadata(attn_mask=mask[:1], extra=extra)),
        (dense, metadata(attn_mask=dense, extra=extra)),
        (prefix, metadata(extra=extra | {"valid_kv_length": 9})),
    ):
        assert_attends_to(visible & also_visible, packed_inputs, fields, causal=causal)


def test_a_mask_with_packed_cross_attention_is_refused(packed_inputs, mask, device):
    extra = packing([0, 8, 12], 8, device) | {"cu_seqlens_q": torch.tensor([0, 3, 12], device=device)}
    with pytest.raises(NotImplementedError, match="only in self-attention"):
        PaddedAttentionImpl(**LAYER).forward(*packed_inputs, metadata(attn_mask=mask[:1], extra=extra))


@pytest.mark.parametrize("starts", [[0, 12], [0, 12, 12]], ids=str)
def test_one_whole_sequence_takes_a_mask_and_any_boundaries(packed_inputs, mask, device, starts):
    extra = packing(starts, 12, device, valid_kv_length=12)
    for starts_q in (None, extra["cu_seqlens_k"].clone()):
        fields = metadata(attn_mask=mask[:1], extra=extra | {"cu_seqlens_q": starts_q})
        assert_attends_to(mask[:1, None, None], packed_inputs, fields)


def test_half_of_the_boundaries_is_an_error(packed_inputs):
    with pytest.raises(ValueError, match="both cu_seqlens_q and cu_seqlens_k"):
        PaddedAttentionImpl(**LAYER).forward(*packed_inputs, metadata(extra={"cu_seqlens_q": torch.tensor([0, 12])}))


@pytest.mark.parametrize("masked", [False, True])
def test_compile(packed_inputs, mask, device, masked):
    impl = PaddedAttentionImpl(**LAYER)
    fields = metadata(attn_mask=mask[:1] if masked else None, extra=packing([0, 8, 12], 8, device, valid_kv_length=12))
    assert_close(testing.compiled(impl.forward)(*packed_inputs, fields), impl.forward(*packed_inputs, fields))


@pytest.mark.parametrize(
    ("layer", "fields", "message"),
    [
        ({"qkv_layout": "THD"}, {}, "qkv_layout"),
        ({"backend_kwargs": {"topk": 4}}, {}, "backend_kwargs, got topk"),
        ({"causal": True}, {"query_ranges": ()}, "query_ranges"),
        ({}, {"full_attn_spans": [[(0, 4)]]}, "full_attn_spans"),
        ({}, {"extra": {"kv_cache_dtype": "fp8"}}, "kv_cache_dtype"),
        ({}, {"extra": packing([0, 8, 12], 8)}, "batch of 1"),
        ({}, {"extra": packing([0, 8, 12], 8, valid_kv_length=12)}, "batch of 1"),
        ({}, {"extra": packing([0, 4, 8, 12], 12, valid_kv_length=12)}, "batch of 1"),
    ],
)
def test_refusals(inputs, layer, fields, message):
    with pytest.raises(NotImplementedError, match=message):
        PaddedAttentionImpl(**LAYER | layer).forward(*inputs, metadata(**fields))


@pytest.mark.parametrize("length", [0, 13])
def test_a_length_outside_the_keys_is_an_error(inputs, length):
    with pytest.raises(ValueError, match="valid_kv_length"):
        PaddedAttentionImpl(**LAYER).forward(*inputs, metadata(extra={"valid_kv_length": length}))


@pytest.fixture
def host(monkeypatch):
    """vllm-omni's own attention modules, with stand-ins for vLLM's logger and for platform detection."""
    spec = importlib.util.find_spec("vllm_omni")
    if spec is None:
        pytest.skip("vllm-omni is not installed")
    root, before = Path(spec.origin).parent, set(sys.modules)
    platform = SimpleNamespace(
        is_rocm=lambda: False,
        is_cuda=lambda: True,
        get_diffusion_attn_backend_cls=lambda selected_backend, **_: names[selected_backend].get_path(),
    )
    for name, members in {
        "vllm": {},
        "vllm.logger": {"init_logger": logging.getLogger},
        "vllm.utils.import_utils": {"resolve_obj_by_qualname": pkgutil.resolve_name},
        "vllm_omni": {"__path__": [str(root)]},
        "vllm_omni.diffusion": {"__path__": [str(root / "diffusion")]},
        "vllm_omni.diffusion.attention.backends.utils": {
            "__path__": [str(root / "diffusion/attention/backends/utils")]
        },
        "vllm_omni.platforms": {"current_omni_platform": platform},
    }.items():
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        vars(sys.modules[name]).update(members)
    modules = {
        name.rpartition(".")[2]: importlib.import_module(f"vllm_omni.diffusion.attention.{name}")
        for name in ("selector", "backends.abstract", "backends.registry", "backends.sdpa")
    }
    names = modules["registry"].DiffusionAttentionBackendEnum
    yield SimpleNamespace(**modules)
    for name in set(sys.modules) - before:
        if "vllm_omni" in name:
            del sys.modules[name]


def test_the_host_selects_and_runs_the_backend(host, inputs, mask):
    spec = SimpleNamespace(backend=register())
    config = SimpleNamespace(resolve_with_source=lambda **_: (spec, "test"))
    backend, _ = host.selector.get_attn_backend_for_role("self", 32, config)
    assert issubclass(backend, host.abstract.AttentionBackend) and not inspect.isabstract(backend)
    assert backend.get_name() == "PADDED_ATTN" and backend.supports_attention_mask(spec)
    assert backend.supports_multi_doc_packed_varlen() and not backend.supports_piecewise_spans
    assert backend.supports_head_size(256) and not backend.supports_head_size(257)

    impl = backend.get_impl_cls()(**LAYER)
    assert isinstance(impl, host.abstract.AttentionImpl) and not impl.supports_kv_cache_dtype("fp8", "cuda")
    bias = torch.randn(2, 1, 12, 12, device=mask.device)
    for form in (mask, mask.float(), mask.long(), bias, bias > -1):
        attn_metadata = backend.get_metadata_cls()(attn_mask=form)
        exact = backend.get_metadata_cls()(attn_mask=form.double() if form is bias else form)
        expected = host.sdpa.SDPAImpl(**LAYER).forward(*(x.double() for x in inputs), exact)
        assert_close(impl.forward(*inputs, attn_metadata), expected)


def test_the_host_has_no_metadata_field_that_was_not_considered(host):
    merged_by_the_host = {"joint_attn_mask", "joint_query", "joint_key", "joint_value", "joint_strategy"}
    hints_for_other_backends = {"video_layout", "packed_padding"}
    fields = {field.name for field in dataclasses.fields(host.abstract.AttentionMetadata)}
    assert fields == set(vars(metadata())) | merged_by_the_host | hints_for_other_backends
