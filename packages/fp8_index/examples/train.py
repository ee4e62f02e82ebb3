"""Trains a small DeepSeek-V3.2 and its indexer from scratch on the bytes of Python's own help. It needs transformers.

It prints the losses beside the reference's, how much of dense attention's weight the indexer's keys hold, and the time
and memory of a step of 32768 tokens. Without a GPU it trains a tiny model with the reference alone.
"""

import argparse
import copy
import time
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from fp8_index.integrations.transformers import Patch, patch

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
# The GPU's model has the real sizes of heads and latents.
SMALL = {"hidden_size": 512, "intermediate_size": 2048, "q_lora_rank": 256, "index_n_heads": 32, "index_topk": 128}
TINY = {"hidden_size": 64, "intermediate_size": 128, "q_lora_rank": 32, "index_n_heads": 4, "index_topk": 12}
TINY |= {"kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16, "index_head_dim": 32}
HEADS, LAYERS, TOKENS, RATE = (16, 3, 512, 5e-4) if ON_GPU else (2, 2, 48, 3e-3)
LONG_TOKENS, LONG_K = 32768, 2048
# The two runs round differently, so they select slightly other keys and drift apart.
TOLERANCE = 0.05


def build() -> Any:
    torch.manual_seed(0)
    shape = {"num_attention_heads": HEADS, "num_key_value_heads": HEADS, "num_hidden_layers": LAYERS, "vocab_size": 256}
    config = AutoConfig.for_model("deepseek_v32", **shape, **(SMALL if ON_GPU else TINY), use_cache=False)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(DEVICE)


def draw(*shape: int) -> Tensor:
    """Stretches of the text, whose length is the last of `shape`."""
    text = torch.tensor(list("".join(topics.values()).encode()))
    return text[torch.randint(len(text) - shape[-1], (*shape[:-1], 1)) + torch.arange(shape[-1])].to(DEVICE)


def backpropagate(model: Any, patched: Patch, ids: Tensor) -> Tensor:
    """The language model's loss, and the indexer's."""
    with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU):
        losses = torch.stack((model.train()(ids, labels=ids).loss, patched.pop_indexer_loss()))
    losses.sum().backward()
    return losses.detach()


def train(model: Any, batches: Tensor, backend: Any) -> Tensor:
    optimizer, losses = torch.optim.AdamW(model.parameters(), RATE), []
    with patch(model, train_indexer=True, backend=backend) as patched:
        for ids in batches:
            losses.append(backpropagate(model, patched, ids))
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return torch.stack(losses)


@torch.no_grad()
def recall(model: Any, ids: Tensor, indexers_from: Any) -> float:
    """The share of dense attention's weight on the indexer's k best keys, for the queries that have more than k."""
    dense, k, rankings = copy.deepcopy(model).eval(), model.config.index_topk, []
    for block, source in zip(dense.model.layers, indexers_from.model.layers, strict=True):
        indexer = block.self_attn.indexer = copy.deepcopy(source.self_attn.indexer)
        indexer.index_topk = ids.shape[1]  # transformers then attends to every key, and ranks them all.
        indexer.register_forward_hook(lambda _module, _inputs, ranking: rankings.append(ranking.long()))
    weights = torch.stack(dense(ids, output_attentions=True).attentions).mean(2)
    return weights.gather(3, torch.stack(rankings)[..., :k])[:, :, k:].sum(3).mean().item()


def time_long_steps(model: Any) -> None:
    model.gradient_checkpointing_enable()
    for block in model.model.layers:
        block.self_attn.indexer.index_topk = LONG_K
    with patch(model, train_indexer=True) as patched:
        for tokens in (LONG_TOKENS // 4, LONG_TOKENS):
            ids = draw(1, tokens)
            backpropagate(model, patched, ids).tolist()  # This compiles, and waits for the GPU.
            torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
            backpropagate(model, patched, ids).tolist()
            ms, gib = 1e3 * (time.perf_counter() - start), torch.cuda.max_memory_allocated() / 2**30
            print(f"{tokens} tokens, k = {LONG_K}, with checkpointing: {ms:.0f} ms and {gib:.2f} GiB")
    print(f"Those are one forward and backward pass on {torch.cuda.get_device_name()}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    untrained = build()
    batches, probe = draw(steps, 8, TOKENS), draw(8, TOKENS)
    models = {backend: copy.deepcopy(untrained) for backend in (["triton"] if ON_GPU else []) + ["reference"]}
    curves = torch.stack([train(model, batches, backend) for backend, model in models.items()], 1)

    print(f"Mean losses at {TOKENS} tokens with k = {untrained.config.index_topk}")
    print("to step" + "".join(f"{backend:>12}{'its indexer':>12}" for backend in models))
    parts, done = curves.tensor_split(min(steps, 10)), 0
    for part in parts:
        done += len(part)
        print(f"{done:7}" + "".join(f"{loss:12.4f}" for loss in part.mean(0).flatten().tolist()))

    model = next(iter(models.values()))
    print(f"Recall of dense attention's weight: {recall(untrained, probe, untrained):.1%} before training,")
    print(f"{recall(model, probe, model):.1%} after it, and {recall(model, probe, untrained):.1%} with the old indexer")
    if ON_GPU:
        time_long_steps(model)
        ours, theirs = torch.stack([part.mean(0)[:, 0] for part in parts]).unbind(1)
        if not torch.allclose(ours, theirs, rtol=TOLERANCE):
            raise SystemExit("THE LOSSES DIFFER")


if __name__ == "__main__":
    main()
