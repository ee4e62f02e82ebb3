"""The reference's options, against their definitions written out for one query at a time."""

import torch

from kernel_shared import assert_close
from padded_attn import reference


def test_options(make_inputs, make_options):
    q, k, v = make_inputs(2, 32, (4, 2), (8, 8), torch.float64)
    options = make_options(("key_mask", "segment_ids", "softcap", "sinks", "bias"), q, k)
    out, lse = reference.padded_attention(q, k, v, window=(6, 2), scale=0.7, return_lse=True, **options)
    ids, cap = options["segment_ids"].tolist(), options["softcap"]
    for batch, query, head in torch.ones(q.shape[:3]).nonzero().tolist():
        near = range(max(query - 6, 0), min(query + 2, 31) + 1)
        seen = [j for j in near if options["key_mask"][batch, j] and ids[batch][j] == ids[batch][query]]
        scores = k[batch, seen, head // 2] @ q[batch, query, head]
        weights = (cap * torch.tanh(0.7 * scores / cap) + options["bias"][0, head, query, seen]).exp()
        total = weights.sum() + options["sinks"][head].double().exp()
        assert_close(out[batch, query, head], weights @ v[batch, seen, head // 2] / total)
        assert_close(lse[batch, query, head], total.log())
