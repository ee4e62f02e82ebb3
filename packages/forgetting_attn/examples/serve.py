"""Serves requests of different lengths from `train.py`'s model, with a paged cache and one CUDA graph for every step.

A step mixes single tokens with chunks of prompts. Pages that every head has forgotten go back to the pool.
"""

import argparse
import itertools
import random
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from train import HEAD_SIZE, Model, draw_batches, help_topics, positive, train

from forgetting_attn import count_forgotten, forgetting_attn_decode, parallel_forgetting_attn

PAGE = 16
LOGIT_BOUND = 1.02 * HEAD_SIZE**0.5
"""Queries and keys have an RMS of 1, but for their rounding."""
TIE = 0.1
"""Rounding may decide between tokens whose logits are this close."""


@dataclass
class Request:
    tokens: list[int]
    new_tokens: int
    cached: int = 0
    generated: int = 0
    pages: list[int] = field(default_factory=list)
    """-1 for one that has been freed."""


class Engine:
    """Each step edits the same few tensors, and replays the same graph."""

    def __init__(self, model: Model, heads: int, seats: int, budget: int, longest: int) -> None:
        self.model, self.budget, self.width = model, budget, -(-longest // PAGE)
        self.seats: list[Request | None] = [None] * seats
        self.free_pages = list(range(1, seats * self.width + 1))  # Page 0 takes what unused tokens write.
        self.pages_written = self.pages_forgotten = 0
        with torch.device(device := model.embedding.weight.device):
            pool = (len(model.blocks), len(self.free_pages) + 1, PAGE, heads)
            self.k, self.v = torch.empty(2, *pool, HEAD_SIZE, dtype=torch.bfloat16 if device.type == "cuda" else None)
            self.g = torch.empty(pool)
            self.starts = torch.zeros(len(model.blocks), seats, heads, dtype=torch.int32)
            self.inputs = torch.zeros(2 * budget + 2 * seats + 1 + seats * self.width, dtype=torch.int64)
        sizes = [budget, budget, seats + 1, seats, seats * self.width]
        self.tokens, self.rows, self.boundaries, self.lengths, table = self.inputs.split(sizes)
        self.table = table.view(seats, self.width)
        self.results = self._forward()  # It compiles the kernels.
        self.graph = torch.cuda.CUDAGraph() if device.type == "cuda" else None
        if self.graph is not None:
            with torch.cuda.graph(self.graph):
                self.results = self._forward()

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Tensor:
        caches = self.k[layer], self.v[layer], self.g[layer]
        for cache, new in zip(caches, (k, v, g), strict=True):
            cache.flatten(0, 1)[self.rows] = new[0]
        starts = self.starts[layer]
        out = forgetting_attn_decode(
            q[0], *caches, self.lengths, seq_start=starts, block_table=self.table, cu_seqlens_q=self.boundaries
        )
        starts.copy_(
            count_forgotten(caches[2], self.lengths, LOGIT_BOUND, k.shape[2], seq_start=starts, block_table=self.table)
        )
        return out[None]

    @torch.no_grad()
    def _forward(self) -> Tensor:
        """Each seat's next token, and how many of its pages all layers have forgotten."""
        layers = [partial(self._attend, layer) for layer in range(len(self.starts))]
        logits = self.model.logits(self.tokens[None], layers)[0, self.boundaries[1:] - 1]
        return torch.stack([logits.argmax(1), self.starts.amin((0, 2)) // PAGE], 1)

    def _fill_inputs(self) -> None:
        """Every seat gets one token, and prompts share the rest of the budget."""
        tokens: list[int] = []
        rows, boundaries, lengths, table = [], [0], [], []
        for seat, request in enumerate(self.seats):
            request = request or Request([], 0)
            stop = min(len(request.tokens), request.cached + self.budget - len(tokens) - (len(self.seats) - seat - 1))
            while len(request.pages) * PAGE < stop:
                request.pages.append(self.free_pages.pop())
                self.pages_written += 1
            tokens += request.tokens[request.cached : stop]
            rows += [request.pages[index // PAGE] * PAGE + index % PAGE for index in range(request.cached, stop)]
            request.cached = stop
            boundaries.append(len(tokens))
            lengths.append(stop)
            table += request.pages + [-1] * (self.width - len(request.pages))
        unused = [0] * (self.budget - len(tokens))
        self.inputs.copy_(torch.tensor(tokens + unused + rows + unused + boundaries + lengths + table))

    def _free(self, request: Request, count: int) -> int:
        freed = [page for page in request.pages[:count] if page != -1]
        self.free_pages += freed
        request.pages[:count] = [-1] * count
        return len(freed)

    def step(self, waiting: deque[Request]) -> None:
        for seat, request in enumerate(self.seats):
            if request is None and waiting:
                self.seats[seat] = waiting.popleft()
                self.starts[:, seat] = 0
        self._fill_inputs()
        if self.graph is None:
            self.results = self._forward()
        else:
            self.graph.replay()
        for seat, (request, (token, forgotten)) in enumerate(zip(self.seats, self.results.tolist(), strict=True)):
            if request is None:
                continue
            self.pages_forgotten += self._free(request, forgotten)
            if request.cached == len(request.tokens):
                request.tokens.append(token)
                request.generated += 1
            if request.generated == request.new_tokens:
                self._free(request, len(request.pages))
                self.seats[seat] = None


@torch.no_grad()
def shortfalls(model: Model, request: Request) -> Tensor:
    """How far each served token's logit is below that of the token which plain generation picks in its place."""
    tokens = torch.tensor(request.tokens, device=model.embedding.weight.device)
    attention = partial(parallel_forgetting_attn, prune_tol=0)
    logits = model.logits(tokens[None, :-1], itertools.repeat(attention))[0, -request.generated :].float()
    return logits.amax(1) - logits.gather(1, tokens[-request.generated :, None])[:, 0]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default, meaning in (
        ("requests", 64, "to serve"),
        ("prompt", 2000, "bytes at most"),
        ("new-tokens", 200, "at most"),
        ("seats", 16, "requests in a step"),
        ("budget", 512, "tokens in a step"),
        ("steps", 300, "of training first"),
        ("length", 1024, "bytes per training sequence"),
        ("layers", 2, "of the model"),
        ("heads", 16, f"per layer, of {HEAD_SIZE} features each"),
    ):
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"{meaning} (default: {default})")
    options, data = parser.parse_args(arguments), help_topics()
    if options.budget < options.seats:
        parser.error(f"--budget must give each of the {options.seats} seats a token, got {options.budget}")
    if max(options.prompt, options.length) >= len(data):
        parser.error(f"--prompt and --length must be below the text's {len(data)} bytes")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)
    torch.manual_seed(0)
    batches = draw_batches(text, options.steps, 2, options.length)
    model, losses, _ = train(Model(options.layers, options.heads).to(device), parallel_forgetting_attn, batches)
    print(f"Trained for {options.steps} steps on {device.type}, to a loss of {losses[-1]:.2f}", flush=True)

    draw = random.Random(0).randint
    requests = [
        Request(list(data[start : start + draw(1, options.prompt)]), draw(1, options.new_tokens))
        for start in [draw(0, len(data) - options.prompt) for _ in range(options.requests)]
    ]
    read = sum(len(request.tokens) for request in requests)
    engine = Engine(model, options.heads, options.seats, options.budget, options.prompt + options.new_tokens)
    waiting, steps, began = deque(requests), 0, time.perf_counter()
    while waiting or any(engine.seats):
        engine.step(waiting)
        steps += 1
    seconds, written = time.perf_counter() - began, sum(request.generated for request in requests)
    print(f"Served {len(requests)} requests in {steps} steps and {seconds:.2f} s")
    print(f"  {written / seconds:,.0f} new tokens per second, beside {read / seconds:,.0f} of the prompts")
    print(f"  {engine.pages_forgotten} of {engine.pages_written} pages were forgotten and freed early")

    gaps = torch.cat([shortfalls(model, request) for request in requests])
    same, tied = int((gaps == 0).sum()), int(((gaps > 0) & (gaps <= TIE)).sum())
    print(f"  {same} of {written} tokens are those of plain generation, and {tied} tie with them within {TIE}")
    if same + tied < written:
        raise SystemExit(f"{written - same - tied} tokens differ from plain generation.")


if __name__ == "__main__":
    main()
