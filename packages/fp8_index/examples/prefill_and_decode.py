"""An engine's use of the whole sparse layer: prefill two prompts, then decode with each step in one CUDA graph.

The weights are those of a randomly initialised `DeepseekV32Attention` from transformers, which quantises nothing. The
script reports how many of that module's selections ours share, and how far the outputs differ given the same keys.
Without a GPU it runs a small model, and no graph.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.models.deepseek_v32 import configuration_deepseek_v32, modeling_deepseek_v32

from fp8_index import (
    fp8_index_topk,
    prepare_keys,
    prepare_queries,
    sparse_attention,
    split_packed_cache,
    write_latent_cache,
)

PAGE_SIZE = 64
DECODE_STEPS = 8
SMALL_MODEL = {"hidden_size": 256, "q_lora_rank": 128, "index_n_heads": 16, "index_topk": 32}
SMALL_MODEL |= {"num_attention_heads": 4, "num_key_value_heads": 4}


class PagedLayer:
    """One attention layer, with the two FP8 caches of a fixed set of requests. They share a page table."""

    def __init__(self, weights: Any, rope: Any, requests: int, longest: int) -> None:
        self.weights, self.rope = weights, rope
        pages = requests * -(-longest // PAGE_SIZE)
        self.block_table = torch.randperm(pages).view(requests, -1)
        packed = torch.zeros(pages, PAGE_SIZE, 1, weights.indexer.head_dim + 4, dtype=torch.uint8)
        self.index_cache = split_packed_cache(packed)
        self.latent_cache = torch.zeros(pages, PAGE_SIZE, 656, dtype=torch.uint8)

    def slots(self, request: Tensor | int, position: Tensor) -> Tensor:
        return self.block_table[request, position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE

    def __call__(
        self, hidden: Tensor, request: Tensor, position: Tensor, cu_seqlen_q: Tensor, k_seqlens: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Cache the new tokens, and return their outputs and selected slots. The first three have a row per token."""
        weights, indexer, slots = self.weights, self.weights.indexer, self.slots(request, position)
        cos, sin = (table[0].chunk(2, 1)[0] for table in self.rope(hidden, position[None]))
        q_latent = weights.q_a_layernorm(weights.q_a_proj(hidden))

        # Select.
        norm = indexer.k_norm
        prepare_keys(indexer.wk(hidden), norm.weight, norm.bias, cos, sin, *self.index_cache, slots, hadamard=True)
        index_q = indexer.wq_b(q_latent).unflatten(1, (indexer.n_heads, indexer.head_dim))
        head_weights = indexer.weights_proj(hidden).float() * (indexer.n_heads * indexer.head_dim) ** -0.5
        queries = prepare_queries(index_q, head_weights, cos, sin, hadamard=True)
        batch = (cu_seqlen_q, k_seqlens, self.block_table)
        selected = fp8_index_topk(*queries, *self.index_cache, *batch, indexer.index_topk, as_slots=True)

        # Attend to the latents themselves: the keys' projection moves to the queries, and the values' to the end.
        latent, k_rope = weights.kv_a_proj_with_mqa(hidden).split((weights.kv_lora_rank, weights.qk_rope_head_dim), 1)
        write_latent_cache(weights.kv_a_layernorm(latent), _rotated(k_rope, cos, sin), self.latent_cache, slots)
        expansion = weights.kv_b_proj.weight.unflatten(0, (weights.num_heads, -1))
        to_keys, to_values = expansion.split((weights.qk_nope_head_dim, weights.v_head_dim), 1)
        q = weights.q_b_proj(q_latent).unflatten(1, (weights.num_heads, -1))
        q, q_rope = q.split((weights.qk_nope_head_dim, weights.qk_rope_head_dim), 2)
        q = torch.cat((torch.einsum("mhd,hdc->mhc", q, to_keys), _rotated(q_rope, cos[:, None], sin[:, None])), 2)
        out = sparse_attention(q, self.latent_cache, selected, weights.scaling)
        return weights.o_proj(torch.einsum("mhc,hdc->mhd", out, to_values).flatten(1)), selected


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Unlike the indexer, the attention pairs neighbouring features."""
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.cat((even * cos - odd * sin, odd * cos + even * sin), -1)


def as_graph(step: Callable[[], tuple[Tensor, ...]]) -> Callable[[], tuple[Tensor, ...]]:
    """Capture `step`, after a first call that compiles its kernels."""
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()

    def replay() -> tuple[Tensor, ...]:
        graph.replay()
        return tuple(result.clone() for result in results)

    return replay


def generate(layer: PagedLayer, hidden: Tensor, prompts: list[int]) -> list[list[Tensor]]:
    """Each request's outputs and selections. `hidden` stands for the rest of the model: `[requests, tokens, ...]`."""
    requests, k_seqlens = torch.arange(len(prompts)), torch.tensor(prompts)
    request = requests.repeat_interleave(k_seqlens)
    position = torch.cat([torch.arange(prompt) for prompt in prompts])
    cu_seqlen_q = torch.tensor([0, *itertools.accumulate(prompts)])
    prefilled = layer(hidden[request, position], request, position, cu_seqlen_q, k_seqlens)

    one_each = torch.arange(len(prompts) + 1)

    def step() -> tuple[Tensor, ...]:
        """Decode the token after the first `k_seqlens`, which a graph reads afresh at each replay."""
        return layer(hidden[requests, k_seqlens], requests, k_seqlens, one_each, k_seqlens + 1)

    decode = as_graph(step) if hidden.is_cuda else step
    steps: list[tuple[Tensor, ...]] = [prefilled]
    for _ in range(DECODE_STEPS):
        steps.append(decode())
        k_seqlens += 1
    owner = torch.cat((request, requests.repeat(DECODE_STEPS)))
    results = [torch.cat(parts) for parts in zip(*steps, strict=True)]
    return [[result[owner == index] for result in results] for index in range(len(prompts))]


def compare(layer: PagedLayer, request: int, hidden: Tensor, out: Tensor, selected: Tensor) -> Tensor:
    """For each token: the share of our keys that transformers selects too, and the output's error given ours."""
    position = torch.arange(len(out))
    position_of_slot = position.new_zeros(layer.block_table.numel() * PAGE_SIZE)
    position_of_slot[layer.slots(request, position)] = position
    # transformers takes no -1. A query that has any selects all its keys, so it may as well repeat its own.
    ours = position_of_slot[selected].where(selected >= 0, position[:, None])
    causal, theirs = position <= position[:, None], []

    def replace_selection(_module: Any, _inputs: Any, selection: Tensor) -> Tensor:
        theirs.append(selection[0].long())
        return ours[None]

    with layer.weights.indexer.register_forward_hook(replace_selection):
        expected = layer.weights(hidden[None, position], layer.rope(hidden, position[None]), causal[None, None])[0][0]
    shared = torch.zeros_like(causal).scatter_(1, theirs[0], True).gather(1, ours).float().mean(1)
    return torch.stack((shared, (out.float() - expected).norm(dim=1) / expected.float().norm(dim=1)), 1)


@torch.no_grad()
def main() -> dict[str, tuple[float, float]]:
    """Each phase's mean overlap and mean error."""
    on_gpu = torch.cuda.is_available()
    torch.manual_seed(0)
    config = configuration_deepseek_v32.DeepseekV32Config(attn_implementation="sdpa", **({} if on_gpu else SMALL_MODEL))
    prompts = [4096, 3000] if on_gpu else [100, 61]
    longest = max(prompts) + DECODE_STEPS
    with torch.device("cuda" if on_gpu else "cpu"):
        weights = modeling_deepseek_v32.DeepseekV32Attention(config, layer_idx=0).bfloat16().eval()
        layer = PagedLayer(weights, modeling_deepseek_v32.DeepseekV32RotaryEmbedding(config), len(prompts), longest)
        hidden = torch.randn(len(prompts), longest, config.hidden_size, dtype=torch.bfloat16)
        results = generate(layer, hidden, prompts)
        comparisons = [compare(layer, index, hidden[index], *result) for index, result in enumerate(results)]

    # The first k tokens take every key that they see, which would flatter the overlap.
    phases = {"prefill": slice(config.index_topk, -DECODE_STEPS), "decode": slice(-DECODE_STEPS, None)}
    print(f"Beside transformers, with k = {config.index_topk} and prompts of {prompts} tokens:")
    means = {}
    for phase, tokens in phases.items():
        share, error = torch.cat([each[tokens] for each in comparisons]).unbind(1)
        means[phase] = share.mean().item(), error.mean().item()
        print(f"  {phase:8}{share.mean():.2%} of the keys are shared, and {share.min():.2%} in the worst row")
        print(f"  {'':8}the output differs by {error.mean():.2%}, and by {error.max():.2%} in the worst row")
    return means


if __name__ == "__main__":
    main()
