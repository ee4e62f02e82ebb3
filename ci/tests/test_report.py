"""The published tables show the saved results."""

import json
import re
from xml.etree import ElementTree

import pytest

from ci import chart, report
from ci.layout import ROOT
from ci.report import PAGE, expected_page


def test_tables_are_current():
    assert PAGE.read_text() == expected_page(), "Run `nox -s report`"


def test_the_chart_is_current():
    assert chart.CHART.read_text() == chart.expected_chart(), "Run `nox -s report`"


def test_the_chart_shows_a_loss_left_of_even(monkeypatch):
    monkeypatch.setattr(chart, "_peers", lambda _: {"a & b": [chart.Dot("T < 5", 0.5), chart.Dot("eager loop", 2.0)]})
    loss, win, *_ = ElementTree.fromstring(chart.expected_chart()).findall("{*}circle")
    assert float(loss.get("cx")) < chart._x(1) < float(win.get("cx"))
    assert (loss[0].text, win.get("fill")) == ("T < 5: 0.50x", "none")


def test_the_chart_reads_eager_loops_and_training_steps(monkeypatch, tmp_path):
    monkeypatch.setattr(chart, "ROOT", tmp_path)
    for folder in ("eager", "training", "first_call"):
        file = tmp_path / "packages/rotary/benchmarks/results" / folder / chart._GPU_FILE
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps({"times": {folder: {"ours": 1.0, "peer": 2.0, "missing": None}}}))
    rows = {"peer": [chart.Dot("eager", 2.0)], "peer, whole model": [chart.Dot("training", 2.0)]}
    assert chart._peers("rotary") == rows


def test_the_chart_shows_the_everyday_shapes():
    peers = chart._peers("padded_attn")
    assert [len(peers[f"Everyday shapes, {timer}"]) for timer in ("GPU time", "eager loop")] == [48, 48]


def test_a_longer_chain_is_a_gain():
    assert report._cell("training, most residues", {"ours": 2000, "peer": 1000}, "peer") == "1000 (2.00x)"


def test_every_result_has_a_table():
    folders = {
        file.parent.relative_to(ROOT).as_posix()
        for file in (*ROOT.glob("packages/*/benchmarks/results/**/*.json"), *ROOT.glob("ci/results/**/*.json"))
    }
    assert folders
    assert not folders - set(re.findall(r"<!-- (?:results|ratios): (\S+) ", PAGE.read_text()))


@pytest.fixture
def table(monkeypatch, tmp_path):
    def table(kind, times):
        (tmp_path / "shapes").mkdir()
        (tmp_path / "shapes/gpu.json").write_text(json.dumps({"gpu": "GPU", "times": times}))
        (tmp_path / "page.md").write_text(f"<!-- {kind}: shapes -->\nstale\n<!-- end -->")
        monkeypatch.setattr(report, "ROOT", tmp_path)
        monkeypatch.setattr(report, "PAGE", tmp_path / "page.md")
        return expected_page().splitlines()[2:-2]

    return table


SHAPES = {
    "a, eager loop in us": {"ours": 40.0, "cuDNN": 50.0, "flash": 10.0},
    "a, GPU time in us": {"ours": 10.0, "cuDNN": 20.0, "flash": 30.0},
    "b, eager loop in us": {"ours": 8.0, "efficient": 8.0},
    "b, GPU time in us": {"ours": 8.0, "cuDNN": None, "efficient": 4.0},
}


def test_a_row_for_each_shape_against_its_best_peer(table):
    assert table("ratios", SHAPES) == [
        "| GPU | Our GPU time in us | Best peer | Speed-up | In an eager loop |",
        "| --- | --- | --- | --- | --- |",
        "| a | 10 | cuDNN | 2.00x | 0.25x |",
        "| b | 8 | efficient | 0.50x | 1.00x |",
    ]


def test_the_summary_has_the_geometric_mean_and_the_worst(table):
    assert table("summary", SHAPES)[2:] == [
        "| GPU time | 2 | 1.00x | 0.50x | b |",
        "| Eager loop | 2 | 0.50x | 0.25x | a |",
    ]


def test_a_summary_of_other_results_is_refused(table):
    with pytest.raises(SystemExit, match="has no GPU times"):
        table("summary", {"a": {"ours": 1.0, "peer": 2.0}})
