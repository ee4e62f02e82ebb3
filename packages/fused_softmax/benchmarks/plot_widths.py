"""Draws bandwidth against row length from a file that `bench_widths.py --save` wrote. It needs matplotlib."""

import argparse
import json
import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

PANELS = {"forward": "Forward", "with backward": "Forward and backward"}


def series(rates: dict[str, dict[str, float | None]], panel: str, contender: str) -> dict[int, float]:
    """The measured rate at each width, in order of width."""
    points = {}
    for label, row in rates.items():
        if (match := re.fullmatch(rf"{panel}, K=(\d+), TB/s", label)) and (rate := row.get(contender)):
            points[int(match[1])] = rate
    return dict(sorted(points.items()))


def draw(source: Path, target: Path) -> None:
    results = json.loads(source.read_text())
    rates, versions = results["times"], results["versions"]
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    for axes, (panel, title) in zip(figure.subplots(1, 2, sharey=True), PANELS.items(), strict=True):
        axes.axhline(rates[f"{panel}, TB/s"]["copy"], color="0.4", linestyle="--", label="plain copy")
        ours, compiled = (series(rates, panel, contender) for contender in ("ours", "torch.compile"))
        for parity, name in enumerate(("even", "odd")):
            for points, style, contender in ((ours, "o-", "fused_softmax"), (compiled, "x:", "torch.compile")):
                widths = [width for width in points if width % 2 == parity]
                label = f"{contender}, {name} K"
                axes.plot(widths, [points[width] for width in widths], f"C{parity}{style}", label=label)
        axes.set_xscale("log", base=2)
        ticks = [4**power for power in range(1, 9)]
        axes.set_xticks(ticks, [str(tick) for tick in ticks])
        axes.set(title=title, xlabel="Row length K")
        axes.grid(alpha=0.3)
    first = figure.axes[0]
    first.set(ylabel="Necessary bytes moved, TB/s", ylim=(0, None))
    figure.legend(*first.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    software = ", ".join(f"{name} {versions[name]}" for name in ("torch", "triton") if name in versions)
    figure.suptitle(f"bf16 softmax with a mask and a bias: {results['gpu']}, {software}")
    # The same results then give the same file.
    with rc_context({"svg.hashsalt": "widths"}):
        figure.savefig(target, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a JSON file in results/widths/")
    parser.add_argument("--format", choices=("svg", "png"), default="svg", help="of the plot, written beside it")
    options = parser.parse_args()
    target = options.results.with_suffix(f".{options.format}")
    try:
        draw(options.results, target)
    except OSError as error:
        parser.error(str(error))
    except (KeyError, TypeError, json.JSONDecodeError):
        parser.error(f"{options.results} was not written by `bench_widths.py --save`")
    print(f"Saved {target}")


if __name__ == "__main__":
    main()
