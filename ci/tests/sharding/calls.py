"""Calls of the public functions, each with placements for some of its arguments. The other tensors stay plain."""

from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.distributed.tensor import Partial, Replicate, Shard

from forgetting_attn import parallel_forgetting_attn
from fp8_index import attention_target, indexer_loss, sparse_attention
from fused_softmax import fused_softmax, pair_bias_attention
from fused_softmax.integrations import cuequivariance
from padded_attn import packed_attention, padded_attention
from padded_attn.integrations import flash_attn
from rotary import apply_rotary_pos_emb, rms_norm_rotary, rotary_embedding

R, P = Replicate(), Partial()
S0, S1, S2, S3 = map(Shard, range(4))


class Call(NamedTuple):
    function: Any
    arguments: dict
    placements: dict
    results: tuple = ()
    """The placements that the results must have."""
    written: tuple = ()


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def mask(*shape):
    return torch.rand(shape) < 0.8


def qkv(batch=3, heads=2, kv_heads=2):
    return {"q": leaf(batch, 9, heads, 16), "k": leaf(batch, 9, kv_heads, 16), "v": leaf(batch, 9, kv_heads, 16)}


def each(placement, names="q k v"):
    return dict.fromkeys(names.split(), placement)


def tables(*shape):
    return {"cos": torch.randn(shape), "sin": torch.randn(shape)}


def selection():
    q, kv = leaf(3, 4, 32, dtype=torch.float16), leaf(12, 32, dtype=torch.float16)
    return {"q": q, "kv": kv, "indices": torch.randint(-1, 12, (3, 6)), "scale": 0.2}


def loss():
    q, k = leaf(3, 2, 16, dtype=torch.float16), leaf(12, 16, dtype=torch.float16)
    return {"q": q, "k": k, "weights": leaf(3, 2), "indices": torch.randint(-1, 12, (3, 6)), "target": torch.rand(3, 6)}


def cached(query):
    arguments = {"positions": torch.randint(20, (2, 5)), "query": query, "key": torch.randn(2, 5, 1, 16)}
    return arguments | {"head_size": 16, "cos_sin_cache": torch.randn(20, 8), "is_neox": False}


def triangle_attention(backend=None, **arguments):
    with mock.patch.object(cuequivariance, "pair_bias_attention", partial(pair_bias_attention, backend=backend)):
        return cuequivariance.triangle_attention(**arguments)


def flash_attention(backend=None, **arguments):
    with mock.patch.object(flash_attn, "padded_attention", partial(padded_attention, backend=backend)):
        return flash_attn.flash_attn_func(**arguments, return_attn_probs=True)[:2]


def accepted():
    """Batches of 3 are uneven on two ranks, and one of 1 leaves a rank nothing."""
    padded = qkv() | {"key_mask": mask(3, 9), "query_mask": mask(3, 9), "causal": True, "return_lse": True}
    options = qkv(2) | {"key_mask": mask(2, 1, 1, 9), "sinks": leaf(2), "bias": leaf(2, 9, 9), "softcap": 3.0}
    options |= {"segment_ids": torch.arange(18).view(2, 9) // 4, "window": (3, 1)}
    packed = {name: leaf(9, 4, 16) for name in "qkv"} | {"cu_seqlens_q": torch.tensor([0, 4, 9]), "sinks": leaf(4)}
    alibi = qkv() | {"alibi_slopes": torch.rand(2), "causal": True}
    two_sided = qkv() | {"alibi_slopes": torch.rand(3, 2)}
    gated = qkv(2) | {"g": (-torch.rand(2, 9, 2)).requires_grad_(), "seq_start": torch.tensor([0, 5])}
    softmax = {
        "input": leaf(3, 2, 4, 5, 7),
        "mask": mask(3, 2, 7),
        "bias": [leaf(3, 1, 4, 5, 7), leaf(7)],
        "scale": 0.5,
    }
    x = leaf(3, 4, 7)
    pairs = {name: leaf(2, 2, 2, 5, 8) for name in "qkv"} | {"bias": leaf(2, 1, 2, 5, 5), "mask": mask(2, 2, 5)}
    prefixes = pairs | {"mask": None, "kv_lengths": torch.tensor([3, 0, 5, 1]).view(2, 2, 1, 1, 1)}
    sparse = selection() | {"value_size": 32, "sinks": leaf(4), "return_lse": True}
    target = selection() | {"lse": torch.randn(3, 4) + 3}
    heads = {"q": leaf(3, 5, 4, 16), "k": leaf(3, 5, 1, 16)}
    norm = heads | {"q_weight": leaf(16), "k_weight": leaf(16), "eps": 0.1} | tables(3, 5, 1, 16)
    weights = each(R, "q_weight k_weight")
    q, k = torch.randn(2, 3, 5, 2, 16)
    return {
        "padded by batch": Call(padded_attention, padded, each(S0, "q k v key_mask"), (S0, S0)),
        "padded by heads": Call(padded_attention, padded, each(S2), (S2, S2)),
        "padded, replicated": Call(padded_attention, qkv(1), each(R), (R,)),
        "padded, an empty shard": Call(padded_attention, qkv(1), each(S0), (S0,)),
        "padded, grouped heads": Call(padded_attention, qkv(1, 4), each(S2), (S2,)),
        "padded, replicated keys": Call(padded_attention, qkv(1, 4), {"q": S2} | each(R, "k v"), (S2,)),
        "padded, one key head": Call(padded_attention, qkv(1, 3, 1), {"q": S2} | each(R, "k v"), (S2,)),
        "options by batch": Call(padded_attention, options, each(S0) | each(R, "sinks bias"), (S0,)),
        "options by heads": Call(padded_attention, options, each(S2) | {"sinks": R, "bias": S0}, (S2,)),
        "packed by heads": Call(packed_attention, packed | {"return_lse": True}, each(S1) | {"sinks": S0}, (S1, S1)),
        "ALiBi by heads": Call(flash_attention, alibi, each(S2) | {"alibi_slopes": S0}, (S2, S1)),
        "ALiBi, replicated slopes": Call(flash_attention, alibi, each(S0) | {"alibi_slopes": R}, (S0, S0)),
        "ALiBi, plain slopes": Call(flash_attention, alibi, each(S2), (S2, S1)),
        "two-sided ALiBi by batch": Call(flash_attention, two_sided, each(S0, "q k v alibi_slopes"), (S0, S0)),
        "forgetting by batch": Call(parallel_forgetting_attn, gated, each(S0, "q k v g"), (S0,)),
        "forgetting by heads": Call(parallel_forgetting_attn, gated, each(S2) | {"g": R}, (S2,)),
        "softmax by batch": Call(fused_softmax, softmax, {"input": S0, "bias": R}, (S0,)),
        "softmax by heads": Call(fused_softmax, softmax, {"input": S2, "bias": R, "mask": R}, (S2,)),
        "softmax in place": Call(fused_softmax, {"input": x, "out": x}, each(S1, "input out"), (S1,), ("out",)),
        "pair bias by batch": Call(pair_bias_attention, pairs, each(S0, "q k v bias"), (S0,)),
        "pair bias by rows": Call(pair_bias_attention, pairs, each(S1) | {"bias": R}, (S1,)),
        "pair bias by heads": Call(pair_bias_attention, pairs, each(S2, "q k v bias"), (S2,)),
        "prefixes by rows": Call(triangle_attention, prefixes, each(S1, "q k v kv_lengths") | {"bias": R}, (S1,)),
        "prefixes by heads": Call(triangle_attention, prefixes, each(S2, "q k v bias"), (S2,)),
        "sparse by queries": Call(sparse_attention, sparse, {"q": S0, "kv": R, "sinks": R}, (S0, S0)),
        "sparse by heads": Call(sparse_attention, sparse, {"q": S1, "kv": R, "sinks": S0}, (S1, S1)),
        "target by queries": Call(attention_target, target, {"q": S0, "kv": R}, (S0,)),
        "target by heads": Call(attention_target, target, {"q": S1, "kv": R, "lse": S1}, (P,)),
        "loss by queries": Call(indexer_loss, loss(), {"q": S0, "k": R, "weights": S0}, (S0,)),
        "rotary by batch": Call(apply_rotary_pos_emb, heads | tables(3, 5, 16), each(S0, "q k"), (S0, S0)),
        "rotary by tokens": Call(apply_rotary_pos_emb, heads | tables(5, 1, 16), each(S1, "q k"), (S1, S1)),
        "rotary by heads": Call(apply_rotary_pos_emb, heads | tables(5, 16), {"q": S2, "k": R}, (S2, R)),
        "rotary, swapped outputs": Call(
            apply_rotary_pos_emb,
            {"q": q, "k": k, "q_embed": k, "k_embed": q} | tables(5, 16),
            each(S2, "q k q_embed k_embed"),
            (S2, S2),
            ("q_embed", "k_embed"),
        ),
        "norm by batch": Call(rms_norm_rotary, norm, each(S0, "q k") | weights, (S0, S0)),
        "norm by heads": Call(rms_norm_rotary, norm, {"q": S2, "k": R} | weights, (S2, R)),
        "cache by batch": Call(
            rotary_embedding, cached(torch.randn(2, 5, 2, 16)), each(S0, "query key"), (S0, S0), ("query", "key")
        ),
        "cache by heads": Call(
            rotary_embedding, cached(leaf(2, 5, 32)), {"query": S2, "key": R}, (S2, R), ("query", "key")
        ),
    }


def refused():
    """By the message."""
    packed = qkv(1) | {"g": torch.zeros(1, 9, 2), "cu_seqlens": torch.tensor([0, 9])}
    return {
        r"k is placed as Shard\(dim=1\), but padded_attention does not communicate; "
        r"redistribute it to Shard\(0\) for batch or Shard\(2\) for heads or Replicate": Call(
            padded_attention, qkv(), {"q": R} | each(S1, "k v")
        ),
        "q is placed as Partial": Call(padded_attention, qkv(), each(P)),
        "k is sharded over heads where an earlier argument is sharded over batch": Call(
            padded_attention, qkv(), {"q": S0} | each(S2, "k v")
        ),
        "the 3 heads of k do not line up": Call(padded_attention, qkv(1, 6, 3), each(S2)),
        "the 1 heads of k do not line up": Call(padded_attention, qkv(1, 4, 1), each(S2)),
        "the 1 heads of q leaves a rank none": Call(padded_attention, qkv(1, 1, 1), each(S2)),
        "sinks requires a gradient": Call(padded_attention, qkv() | {"sinks": leaf(2)}, each(S0)),
        r"key_mask must have shape \[B, Sk\] = \[2, 9\]": Call(
            padded_attention, qkv(2) | {"key_mask": mask(1, 9)}, each(S0)
        ),
        "q is placed as Shard.*parallel_forgetting_attn": Call(parallel_forgetting_attn, packed, each(S0, "q k v g")),
        "input is placed as Shard.*fused_softmax": Call(fused_softmax, {"input": leaf(2, 4)}, {"input": S1}),
        "out is written to": Call(fused_softmax, {"input": leaf(2, 4), "out": leaf(2, 4)}, {"input": S0, "out": R}),
        "kv is placed as Shard.*sparse_attention": Call(
            sparse_attention, selection() | {"value_size": 32}, {"q": S0, "kv": S0}
        ),
        "q is placed as Shard.*indexer_loss": Call(indexer_loss, loss(), {"q": S1, "k": R, "weights": S1}),
        "target is placed as Partial": Call(indexer_loss, loss(), each(R, "q k weights") | {"target": P}),
        "query is placed as Shard.*rotary_embedding": Call(rotary_embedding, cached(leaf(2, 5, 2, 16)), {"query": S3}),
    }
