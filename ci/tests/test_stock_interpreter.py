"""Under Triton's interpreter without our corrections, as in an installed package, a call is right or is refused."""

import pytest

PRELUDE = """
import os
os.environ["TRITON_INTERPRET"] = "1"
from functools import partial

import numpy, pytest, torch, triton
from torch.utils._pytree import tree_leaves

from forgetting_attn import forgetting_attn_decode, parallel_forgetting_attn, pruned_share
from fp8_index import fp8_index, fp8_index_topk, prepare_keys, prepare_queries, quantize, topk, write_cache
from fp8_index import attention_target, indexer_loss, sparse_attention, write_latent_cache
from fp8_index.integrations.deep_gemm import fp8_mqa_logits, fp8_paged_mqa_logits
from fused_softmax import fused_softmax, pair_bias_attention
from kernel_shared import assert_close
from padded_attn import padded_attention, paged_attention
from rotary import apply_rotary_pos_emb, rms_norm_rotary, rotary_embedding

torch.manual_seed(0)
x, gates, table = torch.randn(1, 5, 1, 16), -torch.rand(1, 5, 1), torch.randn(5, 16)
length, positions = torch.tensor([5]), torch.arange(5)[None]


def by_position(q, cache, backend):
    q = q.clone()
    rotary_embedding(positions, q, None, 16, cache, backend=backend)
    return q


# Each takes the main tensor, and then any other that may have a dtype of its own.
ROTATIONS = [
    (lambda q, cos, backend: apply_rotary_pos_emb(q, None, cos, cos, backend=backend)[0], table),
    (by_position, table),
    (lambda q, weight, backend: rms_norm_rotary(q, None, weight, None, table, table, backend=backend)[0], table[0]),
]
gated = lambda q, g, backend: parallel_forgetting_attn(q, q, q, g, backend=backend)
biased = lambda x, bias, backend: fused_softmax(x, None, bias, backend=backend)
WITH_LOOPS = [
    (gated, gates),
    (biased, table[0]),
    (lambda q, g, backend: forgetting_attn_decode(q[:, :1], q, q, g, length, backend=backend), gates),
    (lambda x, mask, backend: fused_softmax(x, mask, out=torch.empty_like(x), backend=backend), -x.relu()),
    (lambda q, _, backend: padded_attention(q, q, q, backend=backend), table),
    (lambda q, _, backend: pair_bias_attention(q.mT, q.mT, q.mT, backend=backend).mT, table),
    (lambda q, _, backend: paged_attention(q, q, q, None, length, backend=backend), table),
]


def train(call, main, other, backend, of_other=False):
    main, other = main.detach().requires_grad_(), other.detach().requires_grad_(of_other)
    result = call(main, other, backend=backend)
    if result.requires_grad:
        return result, torch.autograd.grad(result, main, x.flip(1).to(result.dtype))
    return result


def assert_right(call, main, other):
    actual, expected = call(main, other, backend="triton"), call(main.double(), other.double(), backend="reference")
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert_close(got, wanted)


def assert_refused(reason, call, *arguments):
    with pytest.raises(NotImplementedError, match=f"Triton's interpreter, which .*{reason}.*backend='reference'"):
        call(*arguments, backend="triton")
"""

DTYPES = """
for call, other in ROTATIONS + WITH_LOOPS:
    assert_refused("bfloat16", call, x.bfloat16(), other)
    assert_refused("bfloat16", partial(train, call), x.bfloat16(), other)
assert_refused("bfloat16", torch.compile(by_position, backend="eager", fullgraph=True), x.bfloat16(), table)

q, keys = (torch.randn(*shape, 32).to(torch.float8_e4m3fn) for shape in ((1, 4), (1, 16)))
weights, scales, page = torch.ones(1, 4), torch.ones(1, 16), positions[:, :1]
scoring = (q, weights, keys, scales, positions[0, :2], length, page)
packed = torch.zeros(1, 16, 1, 36, dtype=torch.uint8)
assert_refused("FP8", fp8_index, *scoring)
assert_refused("FP8", fp8_index_topk, *scoring, 2)
assert_refused("FP8", fp8_mqa_logits, q, (keys[0], scales[0]), weights, page[0], length)
assert_refused("FP8", fp8_paged_mqa_logits, q[None], packed, weights, length, page, None, 16)
assert_refused("FP8", quantize, x)
heads, rows = x[0, :1].bfloat16(), table.bfloat16()
assert_refused("bfloat16", partial(sparse_attention, value_size=16), heads, rows, positions, 1.0)
assert_refused("bfloat16", attention_target, heads, rows, positions, weights[:, :1], 1.0)
assert_refused("bfloat16", indexer_loss, heads, rows, weights[:, :1], positions, scales[:, :5])
assert_refused("FP8", write_cache, torch.ones(1, 32), keys, scales, page[0])
assert_refused("FP8", prepare_queries, q.float(), weights, *torch.ones(2, 1, 8))
assert_refused("FP8", prepare_keys, torch.ones(1, 32), *torch.ones(2, 32), *torch.ones(2, 1, 8), keys, scales, page[0])
assert_refused("FP8", write_latent_cache, torch.ones(1, 512), torch.ones(1, 64), torch.zeros(1, 656).byte(), page[0])

if not (triton.__version__.startswith("3.6.") and numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0"):
    for call, other in ROTATIONS + WITH_LOOPS:
        assert_right(partial(train, call), x.half(), other.half())
        assert_right(partial(train, call), x, other.bfloat16())
    assert_refused("bfloat16", partial(train, gated, of_other=True), x, gates.bfloat16())
    assert_refused("bfloat16", partial(train, biased, of_other=True), x, table[0].bfloat16())
    assert topk(table.bfloat16(), 3).sort().values.equal(topk(table.bfloat16(), 3, backend="reference"))
    assert not pruned_share(x.bfloat16(), x.bfloat16(), gates).any()
"""

LOOPS = """
triton.__version__, numpy.__version__ = "3.6.0", "2.4.0"
for call, other in ROTATIONS:
    assert_right(call, x, other)
for call, other in WITH_LOOPS:
    assert_refused("NumPy 2.4", call, x, other)
assert_refused("NumPy 2.4", partial(train, ROTATIONS[2][0]), x, table[0])
assert_refused("NumPy 2.4", topk, table, 3)
assert_refused("NumPy 2.4", pruned_share, x, x, gates)
"""


@pytest.mark.parametrize("script", [DTYPES, LOOPS], ids=["dtypes", "loops"])
def test_a_call_is_right_or_is_refused(run_python, script):
    result = run_python("-c", PRELUDE + script, hide_gpu=True)
    assert result.returncode == 0, result.stdout
