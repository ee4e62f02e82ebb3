"""An engine's use of the indexer: prefill two prompts, then decode with each step in one CUDA graph.

The weights are those of a randomly initialised `DeepseekV32Indexer` from transformers, which scores without
quantising. The script reports how many of that module's selections ours share. Without a GPU it runs a small model,
and no graph.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.models.deepseek_v32 import configuration_deepseek_v32, modeling_deepseek_v32

from fp8_index import fp8_index_topk, quantize, split_packed_cache, write_cache

PAGE_SIZE = 64
DECODE_STEPS = 8
SMALL_MODEL = {"hidden_size": 256, "q_lora_rank": 128, "index_n_heads": 16, "index_topk": 32}


class PagedIndexer:
    """One layer's indexer, with the cache of a fixed set of requests."""

    def __init__(self, weights: Any, rope: Any, requests: int, longest: int) -> None:
        self.weights, self.rope = weights, rope
        pages = requests * -(-longest // PAGE_SIZE)
        self.block_table = torch.randperm(pages).view(requests, -1)
        packed = torch.zeros(pages, PAGE_SIZE, 1, weights.head_dim + 4, dtype=torch.uint8)
        self.k_cache, self.k_s_cache = split_packed_cache(packed)

    def __call__(
        self,
        hidden: Tensor,
        q_latent: Tensor,
        request: Tensor,
        position: Tensor,
        cu_seqlen_q: Tensor,
        k_seqlens: Tensor,
    ) -> Tensor:
        """Cache the new tokens' keys, and select keys for their queries. The first four have a row per token."""
        weights = self.weights
        q = weights.wq_b(q_latent).unflatten(1, (weights.n_heads, weights.head_dim))
        k = weights.k_norm(weights.wk(hidden))[:, None]
        cos, sin = self.rope(hidden, position[None])
        q, k = _rotated(q, cos[0], sin[0]), _rotated(k, cos[0], sin[0])

        slots = self.block_table[request, position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
        write_cache(k[:, 0], self.k_cache, self.k_s_cache, slots)
        q, q_scales = quantize(q)
        # A query's scale is positive, so it can move out of the ReLU and into its head's weight.
        q_s = weights.weights_proj(hidden).float() * q_scales * (weights.n_heads * weights.head_dim) ** -0.5
        cache = (self.k_cache, self.k_s_cache)
        return fp8_index_topk(q, q_s, *cache, cu_seqlen_q, k_seqlens, self.block_table, weights.index_topk)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[1] // 2
    cos, sin = cos[:, None, :half], sin[:, None, :half]
    first, second = x[..., :half], x[..., half : 2 * half]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, x[..., 2 * half :]], -1)


def as_graph(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Capture `step`, after a first call that compiles its kernels."""
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()

    def replay() -> Tensor:
        graph.replay()
        return result.clone()

    return replay


def generate(indexer: PagedIndexer, hidden: Tensor, q_latent: Tensor, prompts: list[int]) -> list[Tensor]:
    """Each request's selections. `hidden` and `q_latent` stand for the rest of the model: `[requests, tokens, ...]`."""
    requests, k_seqlens = torch.arange(len(prompts)), torch.tensor(prompts)
    request = requests.repeat_interleave(k_seqlens)
    position = torch.cat([torch.arange(prompt) for prompt in prompts])
    cu_seqlen_q = torch.tensor([0, *itertools.accumulate(prompts)])
    prefilled = indexer(
        hidden[request, position], q_latent[request, position], request, position, cu_seqlen_q, k_seqlens
    )

    one_each = torch.arange(len(prompts) + 1)

    def step() -> Tensor:
        """Decode the token after the first `k_seqlens`, which a graph reads afresh at each replay."""
        tokens = (hidden[requests, k_seqlens], q_latent[requests, k_seqlens])
        return indexer(*tokens, requests, k_seqlens, one_each, k_seqlens + 1)

    decode = as_graph(step) if hidden.is_cuda else step
    decoded = []
    for _ in range(DECODE_STEPS):
        decoded.append(decode())
        k_seqlens += 1
    return [torch.cat(parts) for parts in zip(prefilled.split(prompts), torch.stack(decoded, 1), strict=True)]


def shared_with_transformers(indexer: PagedIndexer, hidden: Tensor, q_latent: Tensor, selected: Tensor) -> Tensor:
    """For each token of one request, the share of our selections that transformers makes too."""
    tokens = len(selected)
    hidden, q_latent, position = hidden[None, :tokens], q_latent[None, :tokens], torch.arange(tokens)[None]
    causal = torch.ones(1, tokens, tokens, dtype=torch.bool).tril()
    theirs = indexer.weights(hidden, q_latent, indexer.rope(hidden, position), causal, position)[0]
    chosen = torch.zeros_like(causal[0]).scatter_(1, theirs.long(), True)
    return (chosen.gather(1, selected.long().clamp(min=0)) & (selected >= 0)).float().mean(1)


@torch.no_grad()
def main() -> dict[str, float]:
    on_gpu = torch.cuda.is_available()
    torch.manual_seed(0)
    config = configuration_deepseek_v32.DeepseekV32Config(**({} if on_gpu else SMALL_MODEL))
    prompts = [4096, 3000] if on_gpu else [100, 61]
    longest = max(prompts) + DECODE_STEPS
    with torch.device("cuda" if on_gpu else "cpu"):
        weights = modeling_deepseek_v32.DeepseekV32Indexer(config, layer_idx=0).bfloat16()
        indexer = PagedIndexer(weights, modeling_deepseek_v32.DeepseekV32RotaryEmbedding(config), len(prompts), longest)
        hidden = torch.randn(len(prompts), longest, weights.hidden_size, dtype=torch.bfloat16)
        q_latent = torch.randn(len(prompts), longest, weights.q_lora_rank, dtype=torch.bfloat16)
        selections = generate(indexer, hidden, q_latent, prompts)
        shares = [shared_with_transformers(indexer, *each) for each in zip(hidden, q_latent, selections, strict=True)]

    # The first k tokens take every key that they see, which would flatter the result.
    phases = {"prefill": slice(config.index_topk, -DECODE_STEPS), "decode": slice(-DECODE_STEPS, None)}
    print(f"Overlap with transformers' top {config.index_topk}, for prompts of {prompts} tokens:")
    overlaps = {}
    for phase, tokens in phases.items():
        share = torch.cat([each[tokens] for each in shares])
        overlaps[phase] = share.mean().item()
        print(f"  {phase:8}{share.mean():.2%} on average, {share.min():.2%} in the worst of {len(share)} rows")
    return overlaps


if __name__ == "__main__":
    main()
