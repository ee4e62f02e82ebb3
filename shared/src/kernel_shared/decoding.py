"""Decoding steps for the tests, the soak and the benchmarks of both attention packages."""

import importlib
import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import pytest
import torch
from torch import Tensor

from .copied.device import DeviceInfo, device_info
from .draws import Draws
from .testing import pretend_device, runs_hopper_kernels


class Requests(NamedTuple):
    lengths: Sequence[int]
    queries: int | Sequence[int] = 1
    """A number for each request makes q packed."""
    heads: tuple[int, int] = (2, 1)
    sizes: tuple[int, int] = (64, 64)
    page_size: int | None = 16
    dtype: torch.dtype = torch.float16
    gates: tuple[float, float] | None = None
    """The range of the log gates, if there are any."""

    def __str__(self) -> str:
        counts = [self.queries] if isinstance(self.queries, int) else self.queries
        pages = "" if self.page_size is None else f", pages of {self.page_size}"
        return (
            f"B={len(self.lengths)}, {'' if max(counts) == 1 else f'Sq={_span(counts)}, '}T={_span(self.lengths)},"
            f" {self.heads[0]}/{self.heads[1]} heads of {self.sizes[0]}{pages}"
        )

    def arguments(self, device: torch.device | str) -> dict[str, Any]:
        """By name. Pages are shuffled, every row of a cache that is not live holds NaN, and unused page ids are -1."""
        (heads, key_heads), (key_size, value_size), batch = self.heads, self.sizes, len(self.lengths)
        lengths = torch.tensor(self.lengths, dtype=torch.int32, device=device)
        page_size = self.page_size or max(self.lengths)
        live = torch.arange(-(-max(self.lengths) // page_size) * page_size, device=device) < lengths[:, None]
        result: dict[str, Any] = {"cache_seqlens": lengths, "block_table": None}
        if self.page_size is not None:
            used = live[:, ::page_size]
            ids = torch.randperm(int(used.sum()) + 1, device=device)[1:]
            result["block_table"] = torch.full_like(used, -1, dtype=torch.int32).masked_scatter(used, ids.int())
            live = live.new_zeros(len(ids) + 1, page_size).index_put((ids,), live.view(batch, -1, page_size)[used])
        for name, size in (("k_cache", key_size), ("v_cache", value_size)):
            cache = torch.randn(*live.shape, key_heads, size, dtype=self.dtype, device=device)
            result[name] = cache.masked_fill_(~live[..., None, None], torch.nan)
        if self.gates is not None:
            gates = torch.empty(*live.shape, heads, device=device).uniform_(*self.gates)
            result["g_cache"] = gates.masked_fill_(~live[..., None], torch.nan)
        if isinstance(self.queries, int):
            tokens = [batch, self.queries]
        else:
            tokens, boundaries = [sum(self.queries)], [0, *itertools.accumulate(self.queries)]
            result["cu_seqlens_q"] = torch.tensor(boundaries, dtype=torch.int32, device=device)
        return result | {"q": torch.randn(*tokens, heads, key_size, dtype=self.dtype, device=device)}

    def live_bytes(self) -> int:
        of_gates = 0 if self.gates is None else 4 * self.heads[0]
        return sum(self.lengths) * (self.heads[1] * sum(self.sizes) * self.dtype.itemsize + of_gates)


def _span(values: Sequence[int]) -> str:
    return str(values[0]) if min(values) == max(values) else f"{min(values)} to {max(values)}"


def in_float64(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: x.double() if isinstance(x, Tensor) and x.is_floating_point() else x for name, x in arguments.items()}


def choose_decoding(
    package: ModuleType, device: torch.device, monkeypatch: pytest.MonkeyPatch, *, hopper: bool, split: bool
) -> None:
    """Make `package` decode as on a Hopper GPU or on another, and either split short requests or split nothing."""
    if hopper and not runs_hopper_kernels(device):
        pytest.skip("needs a Hopper GPU")
    tuning = importlib.import_module(f"{package.__name__}._common.attention.decode.tuning")
    shortest = 64 if split else 2**30
    monkeypatch.setattr(tuning, "SHORTEST_PIPELINED_SPLIT", shortest)
    for name in ("HOPPER", "HOPPER_TALL", "PORTABLE", "PORTABLE_CHUNKS", "FLOAT32"):
        table = {width: row._replace(shortest_split=shortest) for width, row in getattr(tuning, name).items()}
        monkeypatch.setattr(tuning, name, table)
    multiprocessors = device_info(device).multiprocessors if device.type == "cuda" else 12 if split else 2
    pretend_device(DeviceInfo("nvidia", (9, 0) if hopper else (8, 0), 0, multiprocessors), monkeypatch)


def draw_step(
    package: ModuleType, draws: Draws, device: torch.device, monkeypatch: pytest.MonkeyPatch, gates: Any = None
) -> dict[str, Any]:
    """Random requests and layouts, with lengths and page ids that are out of range among them."""
    hopper = draws.form(False, True, True) and runs_hopper_kernels(device)
    choose_decoding(package, device, monkeypatch, hopper=hopper, split=draws.choice(False, True))
    dtype = draws.form(torch.float16, torch.bfloat16, torch.bfloat16, torch.float32)
    sizes = draws.form((64, 64), (128, 128), (72, 72), (64, 128), (16, 40), (7, 7), (256, 256), (192, 128))
    heads, page_size = draws.form((1, 1), (2, 2), (3, 1), (4, 2), (20, 1)), draws.form(None, 1, 16, 16, 64, 256)
    longest, most = (3000, 400) if device.type == "cuda" else (400, 140 // heads[0] + 16)
    lengths = [draws.integer(1, longest) for _ in range(draws.integer(1, 3))]
    packed = [draws.choice(0, 1, draws.integer(0, 5), draws.integer(17, most)) for _ in lengths]
    queries: Any = draws.form(1, draws.integer(2, 4), draws.integer(17, most), packed, packed)
    arguments = Requests(lengths, queries, heads, sizes, page_size, dtype, gates).arguments(device)

    starts = torch.tensor([[draws.integer(-5, length // 2) for _ in range(heads[1])] for length in lengths])
    arguments["seq_start"] = draws.form(None, starts[:, 0].to(device), starts.to(device))
    if page_size is not None:
        table = arguments["block_table"]
        bad = draws.choice(-1, -(2**31), len(arguments["k_cache"]), 2**31 - 1)
        table.masked_fill_(torch.rand(table.shape, device=device) < draws.choice(0, 0, 0.1), bad)
    if draws.choice(*[False] * 5, True):
        arguments["cache_seqlens"][0] = -5
    if queries is packed:  # Tokens that belong to no request.
        arguments["q"] = torch.nn.functional.pad(arguments["q"], (0, 0, 0, 0, 2, 3), value=torch.nan)
        arguments["cu_seqlens_q"] += 2
    present, index_dtype = (
        {name: x for name, x in arguments.items() if x is not None},
        draws.form(torch.int32, torch.int64),
    )
    tensors = [x if x.is_floating_point() else x.to(index_dtype) for x in present.values()]
    return arguments | dict(zip(present, draws.relaid(*tensors), strict=True))
