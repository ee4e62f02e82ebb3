"""The examples agree with transformers, and learn. Without a GPU they run the reference, as they do for a user."""

import re
import runpy
from pathlib import Path

import pytest

from fp8_index._common import dispatch

pytest.importorskip("transformers.models.deepseek_v32")


@pytest.fixture
def run_example(monkeypatch):
    monkeypatch.setattr(dispatch, "_interpreting", lambda: False)

    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *arguments])
        return runpy.run_path(str(Path(__file__).parents[1] / "examples" / name))["main"]()

    return run


def test_prefill_and_decode_agree_with_transformers(run_example):
    means = run_example("prefill_and_decode.py")
    for overlap, error in (means["prefill"], means["decode"]):
        assert overlap > 0.95
        assert error < 2.0**-4  # The most that e4m3 rounds a value by.


def test_training_raises_the_indexers_recall(run_example, capsys):
    run_example("train.py", "--steps", "60")
    before, after, with_old_indexer = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert after > max(before, with_old_indexer) + 10
