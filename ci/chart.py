"""Draws the README's chart from the saved benchmark results: a row for each peer, and a dot for each workload."""

import json
import math
from collections.abc import Iterator
from html import escape
from typing import Any, NamedTuple

from kernel_shared.summary import EAGER_LOOP, GPU_TIME, ratios

from .layout import PACKAGES, ROOT

CHART = ROOT / "docs" / "speed.svg"
_GPU_FILE = "nvidia-h100-80gb-hbm3.json"
_FOLDERS = ("", "options", "topk", "sparse", "pair_bias", "eager", "training", "flux")
_NOT_PEERS = ("ours", "copy", "deterministic")
_TICKS = (0.0625, 0.125, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64)
_WIDTH, _LEFT, _RIGHT, _TOP, _ROW = 860, 330, 835, 64, 19
_FONT = 'font-family="sans-serif" font-size="12"'
_AHEAD, _BEHIND, _GREY = "#1a6fb5", "#c8551b", "#d8d8d8"


class Dot(NamedTuple):
    workload: str
    speed_up: float


def _times(package: str, folder: str) -> dict[str, Any]:
    file = ROOT / "packages" / package / "benchmarks" / "results" / folder / _GPU_FILE
    return json.loads(file.read_text())["times"] if file.exists() else {}


def _peers(package: str) -> dict[str, list[Dot]]:
    peers: dict[str, list[Dot]] = {}
    for timer in (GPU_TIME, EAGER_LOOP):
        if shapes := ratios(_times(package, "shapes"), timer):
            dots = [Dot(f"{name}, {timer}", ratio.speed_up) for name, ratio in shapes.items()]
            peers[f"Everyday shapes, {timer}"] = dots
    for folder in _FOLDERS:
        for workload, times in _times(package, folder).items():
            for peer, time in times.items():
                if time and not peer.startswith(_NOT_PEERS) and "MiB" not in workload:
                    label = f"{peer}, whole model" if folder == "training" else peer
                    peers.setdefault(label, []).append(Dot(workload, time / times["ours"]))
    return peers


def _x(speed_up: float) -> float:
    share = math.log(speed_up / _TICKS[0]) / math.log(_TICKS[-1] / _TICKS[0])
    return round(_LEFT + min(max(share, 0), 1) * (_RIGHT - _LEFT), 1)


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(words)}</text>'


def _dots(dots: list[Dot], y: int) -> Iterator[str]:
    for workload, speed_up in dots:
        colour = _AHEAD if speed_up >= 1 else _BEHIND
        fill = "none" if "eager loop" in workload else colour
        yield (
            f'<circle cx="{_x(speed_up)}" cy="{y}" r="4" stroke="{colour}" fill="{fill}" fill-opacity="0.5">'
            f"<title>{escape(workload)}: {speed_up:.2f}x</title></circle>"
        )


def expected_chart() -> str:
    rows, y = [], _TOP
    for package in PACKAGES:
        if not (peers := _peers(package)):
            continue
        rows.append(f'<path d="M12 {y}H{_RIGHT}" stroke="{_GREY}"/>')
        rows.append(_text(12, y + _ROW - 2, package, 'font-weight="bold"'))
        for peer, dots in peers.items():
            y += _ROW
            rows += [_text(_LEFT - 10, y - 2, peer, 'text-anchor="end"'), *_dots(dots, y - 6)]
        y += 8
    axis = [
        f'<path d="M{_x(tick)} {_TOP}V{y}" stroke="{"#333" if tick == 1 else _GREY}"/>'
        + _text(_x(tick), y + 16, f"{tick}x", 'text-anchor="middle"')
        for tick in _TICKS
    ]
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y + 28}" {_FONT}>',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(12, 26, "Speed-up over each peer on an H100", 'font-size="16" font-weight="bold"'),
        _text(12, 46, "A dot is one workload: solid in GPU time, hollow in an eager loop. Left of 1x, the peer wins."),
        *axis,
        *rows,
        "</svg>\n",
    ]
    return "\n".join(lines)
