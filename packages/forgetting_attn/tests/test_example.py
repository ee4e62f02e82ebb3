"""The training example runs, and notices a wrong kernel."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import forgetting_attn

EXAMPLE = str(Path(__file__).parents[1] / "examples" / "train.py")
TINY = ["--batch=1", "--length=260", "--short-length=48", "--layers=1", "--heads=1"]


@pytest.fixture
def run_example(monkeypatch):
    monkeypatch.setitem(sys.modules, "fla.ops.forgetting_attn", None)  # fla tunes itself for a long time.
    return lambda *arguments: runpy.run_path(EXAMPLE)["main"]([*TINY, *arguments])


def test_it_learns_and_reports(run_example, capsys):
    run_example("--steps=3")
    report = capsys.readouterr().out
    losses = [(float(a), float(b)) for a, b in re.findall(r"\d+ to \d+ +([\d.]+) +([\d.]+)", report)]
    assert len(losses) == 3 and all(ours == pytest.approx(exact, rel=0.005) for ours, exact in losses)
    first, last = map(float, re.findall(r"loss ([\d.]+) at first, ([\d.]+) after", report)[0])
    assert last < first - 0.05
    assert "learned gates, by layer: 16.7%" in report
    assert re.search("step with fla +missing", report)


def test_it_fails_with_a_wrong_kernel(run_example, monkeypatch):
    monkeypatch.setattr(forgetting_attn, "parallel_forgetting_attn", lambda q, k, v, g, **_: v * 0)
    with pytest.raises(SystemExit, match="strayed from the reference"):
        run_example("--steps=30", "--heads=4", "--length=48")


def test_it_refuses_a_text_that_is_too_short(run_example, tmp_path, capsys):
    (tmp_path / "note.txt").write_text("Too short.")
    with pytest.raises(SystemExit):
        run_example(f"--text={tmp_path / 'note.txt'}")
    assert "longer than a sequence of 260 bytes, got 10" in capsys.readouterr().err
