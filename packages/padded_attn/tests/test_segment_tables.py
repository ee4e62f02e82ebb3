"""The table that segment ids become, in a row too long for the interpreter to attend over."""

import torch

from padded_attn._attention.kernels import segments


def test_a_long_row_with_ids_in_any_order(device):
    lengths = torch.cat([torch.randint(1, 40, (30,)), torch.tensor([16400]), torch.randint(1, 200, (12,))])
    run_ids = torch.randint(-20, 20, lengths.shape) * (2**31 + 1)
    ids = run_ids.repeat_interleave(lengths).to(device)
    length, blocks = len(ids), -(-len(ids) // segments.BLOCK.value)
    summaries = torch.empty(blocks, segments.SUMMARY_WORDS.value, dtype=torch.int32, device=device)
    table = torch.empty(segments.SEGMENT_FIELDS.value, length, dtype=torch.int32, device=device)
    segments.summarize_ids_kernel[(blocks,)](segments.Ids(ids, 0, 1), summaries, length)
    segments.table_from_ids_kernel[(blocks,)](segments.Ids(ids, 0, 1), summaries, table, length, num_warps=16)
    for each in ids.unique():
        tokens = (ids == each).nonzero()[:, 0]
        first, stop = int(tokens[0]), int(tokens[-1]) + 1
        assert table[:, tokens].T.unique(dim=0).tolist() == [[first, first, stop, stop - first > len(tokens), 0]]
