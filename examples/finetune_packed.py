"""Fine-tunes a language model on packed documents with "padded_attn" and with "sdpa", and compares losses and times.

Both runs start from the same weights, and see the same batches without dropout. It needs transformers.
"""

import argparse
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening

from padded_attn.integrations.transformers import register

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
# The GPU computes in bf16, so there the two runs round differently and drift apart.
TOLERANCE = 2e-2 if ON_GPU else 1e-3


def pack(documents: list[list[int]], tokens: int, steps: int) -> list[dict[str, Any]]:
    """Rows of exactly `tokens` tokens. Position ids start again at each document, and no label crosses a boundary."""
    collate, batches = DataCollatorWithFlattening(), []
    row: list[dict[str, list[int]]] = []
    room = tokens
    for document in documents:
        row.append({"input_ids": document[:room]})
        room -= len(document)
        if room <= 0:
            batches.append({name: x.to(DEVICE) for name, x in collate(row).items()})
            row, room = [], tokens
        if len(batches) == steps:
            return batches
    raise SystemExit(f"The text fills only {len(batches)} of {steps} rows of {tokens} tokens.")


def fine_tune(name: str, attention: str, batches: list[dict[str, Any]], rate: float) -> tuple[list[float], list[float]]:
    """Each step's loss and seconds."""
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation=attention, dtype=torch.float32)
    # Evaluation mode turns off dropout, which each attention would draw in its own way.
    model.to(DEVICE).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    losses, seconds = [], []
    for batch in batches:
        start = time.perf_counter()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU):
            # With a cache, "sdpa" would let the documents see each other.
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # This waits for the GPU.
        seconds.append(time.perf_counter() - start)
    return losses, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="documents between blank lines; by default, Python's own help")
    parser.add_argument("--tokens", type=int, default=8192 if ON_GPU else 128, help="per step")
    parser.add_argument("--steps", type=int, default=10 if ON_GPU else 3)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    arguments = parser.parse_args()
    if arguments.steps < 2 or arguments.tokens < 2:
        parser.error("--steps and --tokens must be at least 2; the first step is not timed")

    text = arguments.text.read_text(encoding="utf-8") if arguments.text else "\n\n".join(topics.values())
    paragraphs = [paragraph for paragraph in text.split("\n\n") if paragraph.strip()]
    documents = AutoTokenizer.from_pretrained(arguments.model)(paragraphs, truncation=True)["input_ids"]
    batches = pack(documents, arguments.tokens, arguments.steps)
    count = sum(int((batch["position_ids"] == 0).sum()) for batch in batches)
    print(f"{arguments.model}: {count} documents in {arguments.steps} rows of {arguments.tokens} tokens")

    runs = {each: fine_tune(arguments.model, each, batches, arguments.learning_rate) for each in (register(), "sdpa")}
    pairs = list(zip(runs["padded_attn"][0], runs["sdpa"][0], strict=True))
    print(f"{'step':>4}{'padded_attn':>14}{'sdpa':>14}")
    for step, (ours, theirs) in enumerate(pairs, 1):
        print(f"{step:4}{ours:14.4f}{theirs:14.4f}")
    # The first step compiles the kernels.
    print(f"{'ms':>4}" + "".join(f"{1e3 * torch.tensor(seconds[1:]).median():14.1f}" for _, seconds in runs.values()))
    if ON_GPU:
        print(f"The times are medians of whole steps on {torch.cuda.get_device_name()}.")
    else:
        print("On the CPU, padded_attn runs its reference, so these times say nothing about speed on a GPU.")
    if not all(abs(ours - theirs) <= TOLERANCE * theirs for ours, theirs in pairs):
        raise SystemExit("THE LOSSES DIFFER")
    print("The losses agree.")


if __name__ == "__main__":
    main()
