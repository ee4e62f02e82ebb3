"""Trains a small byte-level Forgetting Transformer on real text.

First on short sequences, once with the kernels and once with the reference from the same seed, to compare the losses.
Then on long ones, to time a step beside fla and to see how much the learned gates let the kernels skip.
"""

import argparse
import copy
import importlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, logsigmoid, rms_norm

from forgetting_attn import parallel_forgetting_attn, pruned_share, reference

Attention: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

HEAD_SIZE = 64
LEARNING_RATE = 1e-3
LOSS_TOLERANCE = 0.05
"""Rounding sends two runs apart, so their mean losses agree only to within a few percent."""


class Block(nn.Module):
    def __init__(self, heads: int) -> None:
        super().__init__()
        width = heads * HEAD_SIZE
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.forget = nn.Linear(width, heads)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x: Tensor, attention: Attention) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = self.qkv(normed).unflatten(2, (3, -1, HEAD_SIZE)).unbind(2)
        # Pruning rests on a bound on the logits, which normalised queries and keys keep tight.
        q, k = (rms_norm(heads, (HEAD_SIZE,), eps=1e-6).to(v.dtype) for heads in (q, k))
        x = x + self.out(attention(q, k, v, logsigmoid(self.forget(normed).float())).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class Model(nn.Module):
    """The gates are its only sense of position."""

    def __init__(self, layers: int, heads: int) -> None:
        super().__init__()
        width = heads * HEAD_SIZE
        self.embedding = nn.Embedding(256, width)
        self.blocks = nn.ModuleList(Block(heads) for _ in range(layers))
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 256))

    def logits(self, tokens: Tensor, attentions: Iterable[Attention]) -> Tensor:
        """Takes an attention for each layer."""
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
            x = self.embedding(tokens)
            for block, attention in zip(self.blocks, attentions, strict=False):
                x = block(x, attention)
            return self.head(x)

    def forward(self, tokens: Tensor, attention: Attention) -> Tensor:
        """The mean loss of predicting each byte from those before it, in nats."""
        logits = self.logits(tokens[:, :-1], itertools.repeat(attention))
        return cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())


class Run(NamedTuple):
    model: Model
    losses: list[float]
    step_ms: float


def help_topics() -> bytes:
    return "\n".join(importlib.import_module("pydoc_data.topics").topics.values()).encode()


def draw_batches(text: Tensor, steps: int, batch: int, length: int) -> Tensor:
    starts = torch.randint(len(text) - length, (steps, batch), generator=torch.Generator().manual_seed(0))
    return text.unfold(0, length + 1, 1)[starts.to(text.device)]


def train(start: Model, attention: Attention, batches: Tensor) -> Run:
    """Train a copy of `start`, one step per batch."""
    model, steps = copy.deepcopy(start), len(batches)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(10 * (step + 1), steps - step) / steps)
    losses, seconds = [], []
    for tokens in batches:
        began = time.perf_counter()
        loss = model(tokens.long(), attention)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())  # Waits for the whole step.
        seconds.append(time.perf_counter() - began)
    return Run(model, losses, 1000 * statistics.median(seconds))


def compare_losses(start: Model, kernels: Attention, batches: Tensor) -> bool:
    ours, exact = (train(start, each, batches).losses for each in (kernels, reference.parallel_forgetting_attn))
    print(f"  {'steps':12}{'kernels':>10}{'reference':>11}")
    stride, agree = math.ceil(len(batches) / 6), True
    for first in range(0, len(batches), stride):
        steps = slice(first, min(first + stride, len(batches)))
        got, wanted = statistics.fmean(ours[steps]), statistics.fmean(exact[steps])
        print(f"  {f'{first + 1} to {steps.stop}':12}{got:10.4f}{wanted:11.4f}", flush=True)
        agree &= abs(got - wanted) <= LOSS_TOLERANCE * wanted
    return agree


def report_pruning(when: str, model: Model, kernels: Attention, tokens: Tensor) -> None:
    shares: list[float] = []

    def recording(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Tensor:
        shares.append(pruned_share(q, k, g).mean().item())
        return kernels(q, k, v, g)

    with torch.no_grad():
        model(tokens.long(), recording)
    print(f"  tiles pruned {when}, by layer: {', '.join(f'{share:.1%}' for share in shares)}", flush=True)


def report_step_times(model: Model, kernels: Attention, batches: Tensor) -> None:
    ours = train(model, kernels, batches).step_ms
    print(f"  {'step with the kernels':28}{ours:8.1f} ms", flush=True)

    def beside_ours(attention: Attention) -> str:
        step_ms = train(model, attention, batches).step_ms
        return f"{step_ms:8.1f} ms  {step_ms / ours:.2f}x"

    print(f"  {'step without pruning':28}{beside_ours(partial(parallel_forgetting_attn, prune_tol=0))}", flush=True)
    try:
        fla = importlib.import_module("fla.ops.forgetting_attn").parallel_forgetting_attn if batches.is_cuda else None
    except ModuleNotFoundError as error:
        print(f"  {'step with fla':28}missing: {error.name} is not installed")
    else:
        print(f"  {'step with fla':28}{'missing: it needs a GPU' if fla is None else beside_ours(fla)}")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a file to learn from (default: Python's own help topics)")
    for name, default, meaning in (
        ("steps", 300, "of each training run"),
        ("batch", 2, "sequences per step"),
        ("length", 8192, "bytes per long sequence"),
        ("short-length", 1024, "bytes per short sequence, whose square the reference holds in memory"),
        ("layers", 2, "of the model"),
        ("heads", 16, f"per layer, of {HEAD_SIZE} features each"),
    ):
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"{meaning} (default: {default})")
    options = parser.parse_args(arguments)
    if options.text is None:
        data = help_topics()
    elif options.text.is_file():
        data = options.text.read_bytes()
    else:
        parser.error(f"--text must be a file, got {options.text}")
    if len(data) <= (longest := max(options.length, options.short_length)):
        parser.error(f"the text must be longer than a sequence of {longest} bytes, got {len(data)}")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kernels = partial(parallel_forgetting_attn, backend="triton")
    nothing = torch.empty(0, 1, 1, HEAD_SIZE, device=device)
    try:
        kernels(nothing, nothing, nothing, nothing[..., 0])
    except (ImportError, ValueError) as error:
        parser.error(f"the kernels cannot run here: {error}")
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)
    torch.manual_seed(0)
    model = Model(options.layers, options.heads).to(device)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    where = torch.cuda.get_device_name() if text.is_cuda else "Triton's interpreter, whose times mean nothing"
    print(f"{parameters:,} parameters and {len(data):,} bytes of text, on {where}")

    print(f"Mean loss with {options.batch} x {options.short_length} bytes per step", flush=True)
    agree = compare_losses(model, kernels, draw_batches(text, options.steps, options.batch, options.short_length))

    print(f"Training with {options.batch} x {options.length} bytes per step")
    batches = draw_batches(text, options.steps, options.batch, options.length)
    report_pruning("at the start", model, kernels, batches[0])
    trained = train(model, kernels, batches)
    print(f"  loss {trained.losses[0]:.4f} at first, {trained.losses[-1]:.4f} after {options.steps} steps")
    report_pruning("with the learned gates", trained.model, kernels, batches[0])
    report_step_times(trained.model, kernels, batches[: math.ceil(options.steps / 20)])
    if not agree:
        raise SystemExit(f"The loss strayed from the reference's by more than {LOSS_TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
