"""The published tables show the saved results."""

import json
from xml.etree import ElementTree

from ci import chart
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
    assert chart._peers("rotary") == {"peer": [chart.Dot("eager", 2.0), chart.Dot("training", 2.0)]}


def test_every_result_has_a_table():
    folders = {
        file.parent.relative_to(ROOT).as_posix() for file in ROOT.glob("packages/*/benchmarks/results/**/*.json")
    }
    assert folders
    assert not [folder for folder in folders if f"<!-- results: {folder} " not in PAGE.read_text()]
