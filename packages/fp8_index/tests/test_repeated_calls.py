"""A prepared call is repeated for every call that it suits, and for no other."""

import pytest
import torch

from fp8_index import (
    fp8_index,
    fp8_index_topk,
    prepare_keys,
    prepare_queries,
    prepare_schedule,
    quantize,
    reference,
    split_packed_cache,
    topk,
    write_cache,
    write_latent_cache,
)
from fp8_index.integrations.deep_gemm import fp8_mqa_logits, fp8_paged_mqa_logits
from kernel_shared.repeated_calls import assert_every_parameter_counts
from kernel_shared.testing import assert_same_bits, recorded_preparations

FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def _on_the_device(device):
    with device:
        yield


def fp8(*shape):
    return torch.randn(shape).to(FP8)


def packed_cache():
    return torch.randint(50, 70, (4, 16, 1, 36), dtype=torch.uint8)


def scoring():
    """The arguments that `fp8_index` and `fp8_index_topk` share, and another value for each."""

    def operands():
        return {"q": fp8(3, 4, 32), "q_s": torch.randn(3, 4), "k_cache": fp8(4, 16, 32), "k_s_cache": torch.rand(4, 16)}

    table = torch.arange(4).view(2, 2)
    arguments = {"cu_seqlen_q": torch.tensor([0, 1, 3]), "k_seqlens": torch.tensor([30, 4]), "block_offset": table}
    changes = {"cu_seqlen_q": torch.tensor([0, 2, 3]), "k_seqlens": torch.tensor([9, 30]), "block_offset": 3 - table}
    changes |= {"max_q_seqlen": 1, "max_k_seqlen": 8, "schedule": torch.ones(2, 3, dtype=torch.int32)}
    return operands() | arguments, operands() | changes


def assert_scoring_parameters_count(function, arguments, changes, no_effect):
    """`raw_k_seqlens` needs `causal`, and `compress_ratio` needs `raw_k_seqlens`: hence two first calls."""
    plain = {"causal": False, "raw_k_seqlens": None, "compress_ratio": 1}
    others = ("raw_k_seqlens", "compress_ratio", *no_effect)
    assert_every_parameter_counts(function, arguments | {"causal": True}, changes | plain, others)
    compressed = {"causal": True, "raw_k_seqlens": torch.tensor([40, 40]), "compress_ratio": 2}
    changed = {"causal": True, "raw_k_seqlens": torch.tensor([12, 2]), "compress_ratio": 4}
    assert_every_parameter_counts(function, arguments | compressed, changes | changed, ("causal", *no_effect))


def test_fp8_index():
    arguments, changes = scoring()
    changes |= {"return_row_k_seqlens": True, "trim_causal_tail": True}
    assert_scoring_parameters_count(fp8_index, arguments, changes, ("max_q_seqlen", "schedule"))


def test_fp8_index_topk():
    arguments, changes = scoring()
    arguments["k_s_cache"][2, 0] = torch.nan  # Only a row that is not scored can choose this key.
    changes |= {"k": 11, "workspace_bytes": 32 * 4, "skip_short_rows": True, "as_slots": True}
    no_effect = ("max_q_seqlen", "workspace_bytes", "schedule")
    assert_scoring_parameters_count(fp8_index_topk, arguments | {"k": 12}, changes, no_effect)


def test_prepare_schedule():
    arguments = {"cu_seqlen_q": torch.tensor([0, 4, 8]), "k_seqlens": torch.tensor([900, 300]), "heads": 16}
    changes = {"cu_seqlen_q": torch.tensor([0, 0, 8]), "k_seqlens": torch.tensor([300, 900]), "heads": 128}
    assert_every_parameter_counts(prepare_schedule, arguments | {"max_q_seqlen": 4}, changes | {"max_q_seqlen": 1})


def test_fp8_mqa_logits():
    def operands():
        return {"q": fp8(2, 4, 32), "kv": (fp8(20, 32), torch.rand(20)), "weights": torch.randn(2, 4)}

    arguments = operands() | {"starts": torch.tensor([0, 3]), "ends": torch.tensor([9, 20])}
    changes = operands() | {"starts": torch.tensor([1, 2]), "ends": torch.tensor([20, 9]), "clean_logits": False}
    assert_every_parameter_counts(fp8_mqa_logits, arguments, changes | {"max_seqlen_k": 20})


@pytest.mark.parametrize(("lengths", "others"), [([30, 9], [20, 5]), ([[4, 30], [8, 9]], [[7, 30], [2, 9]])])
def test_fp8_paged_mqa_logits(lengths, others):
    def operands():
        return {"q": fp8(2, 2, 4, 32), "cache": packed_cache(), "weights": torch.randn(4, 4)}

    table, schedule = torch.arange(4).view(2, 2), torch.zeros(3, 2, dtype=torch.int32)
    arguments = {"context_lens": torch.tensor(lengths), "block_table": table, "schedule": None, "max_len": 32}
    changes = {"context_lens": torch.tensor(others), "block_table": 3 - table, "schedule": schedule, "max_len": 8}
    arguments, changes = operands() | arguments, operands() | changes | {"clean_logits": True}
    assert_every_parameter_counts(fp8_paged_mqa_logits, arguments, changes, no_effect=("schedule",))
    fp8_paged_mqa_logits(**arguments | {"schedule": schedule}, backend="triton")
    with pytest.raises(TypeError, match="schedule must have dtype"):
        fp8_paged_mqa_logits(**arguments | {"schedule": schedule.long()}, backend="triton")


@pytest.mark.parametrize("has_out", [False, True])
def test_topk(has_out):
    out = torch.zeros(2, 5, dtype=torch.int32)
    arguments = {"scores": torch.randn(2, 40), "k": 5, "out": out if has_out else None}
    changes = {"scores": torch.randn(2, 40), "lengths": torch.tensor([7, 3])}
    changes |= {"k": 5, "out": None} if has_out else {"k": 6, "out": out}  # `out` fixes k.
    assert_every_parameter_counts(topk, arguments, changes, no_effect=("k",) if has_out else ())


def test_quantize():
    assert_every_parameter_counts(quantize, {"x": torch.randn(3, 32)}, {"x": torch.randn(3, 32), "ue8m0": True})


@pytest.mark.parametrize("packed", [False, True])
def test_write_cache(packed):
    def operands():
        k_cache, k_s_cache = (packed_cache(), None) if packed else split_packed_cache(packed_cache())
        return {"k": torch.randn(2, 32), "k_cache": k_cache, "k_s_cache": k_s_cache}

    arguments = operands() | {"slot_mapping": torch.tensor([3, 40])}
    changes = operands() | {"slot_mapping": torch.tensor([17, -1]), "ue8m0": True}
    assert_every_parameter_counts(write_cache, arguments, changes, no_effect=("k_s_cache",) if packed else ())


def test_write_latent_cache():
    def operands():
        return {"latent": torch.randn(2, 16), "k_rope": torch.randn(2, 8), "cache": torch.randn(4, 16, 24)}

    arguments, changes = ({**operands(), "slot_mapping": torch.tensor(slots)} for slots in ([3, 40], [17, -1]))
    assert_every_parameter_counts(write_latent_cache, arguments, changes)


TRANSFORMS = {"interleaved": True, "hadamard": True, "ue8m0": True}


def test_prepare_queries():
    def operands():
        return {
            "q": torch.randn(2, 4, 32),
            "weights": torch.randn(2, 4),
            "cos": torch.randn(2, 8),
            "sin": torch.randn(2, 8),
        }

    assert_every_parameter_counts(prepare_queries, operands(), operands() | TRANSFORMS)


def test_prepare_keys():
    def operands(slots):
        k_cache, k_s_cache = split_packed_cache(packed_cache())
        shapes = {"k": (2, 32), "norm_weight": (32,), "norm_bias": (32,), "cos": (2, 8), "sin": (2, 8)}
        cache = {"k_cache": k_cache, "k_s_cache": k_s_cache, "slot_mapping": torch.tensor(slots)}
        return {name: torch.randn(shape) for name, shape in shapes.items()} | cache

    assert_every_parameter_counts(prepare_keys, operands([3, 40]), operands([17, -1]) | TRANSFORMS | {"eps": 1})


def test_an_out_that_overlaps_does_not_repeat_a_call_in_place():
    memory = torch.randn(8, 64)
    for first, writes_to_out in ((4, [True]), (1, [False]), (4, []), (1, [])):
        scores, out = memory.normal_()[:3], memory[first : first + 3, :20].view(torch.int32)
        expected = reference.topk(scores, 20)
        with recorded_preparations() as prepared:
            assert topk(scores, 20, out=out, backend="triton") is out
        assert_same_bits(out, expected)
        assert [bool(recorder.written) for recorder in prepared] == writes_to_out


@pytest.mark.parametrize("autocast", [False, True])
def test_a_repeated_training_step_prepares_nothing(device, autocast):
    """No function here has a gradient, but a model in training hands them tensors that need one."""
    batch, _ = scoring()
    weight, slots = torch.randn(3, 4, 32, requires_grad=True), torch.tensor([0, 1, 2])

    def step():
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            x = weight * 2
            write_cache(x[:, 0], batch["k_cache"], batch["k_s_cache"], slots, backend="triton")
            q, scales = quantize(x, backend="triton")
            keys = fp8_index_topk(**batch | {"q": q, "q_s": scales * x[..., 0]}, k=4, backend="triton")
            heads = topk(x[..., 1], 4, backend="triton")
        assert not scales.requires_grad
        return torch.autograd.grad((x[..., 2] * keys * heads).sum(), weight)

    first = step()
    with recorded_preparations() as prepared:
        assert_same_bits(step(), first)
    assert not prepared


def test_a_call_that_passed_without_gradients_is_refused_with_them():
    batch, _ = scoring()
    batch["q_s"].requires_grad_()
    with torch.no_grad():
        fp8_index(**batch, backend="triton")
    with pytest.raises(ValueError, match="must not require a gradient"):
        fp8_index(**batch, backend="triton")
