"""The serving example runs, frees pages, and notices a wrong kernel."""

import re
import runpy
from functools import partial
from pathlib import Path

import pytest

import forgetting_attn

FOLDER = Path(__file__).parents[1] / "examples"
TINY = "--requests=3 --prompt=200 --new-tokens=4 --seats=2 --budget=64 --steps=2 --length=32 --layers=1 --heads=1"


@pytest.fixture
def run_example(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return lambda: runpy.run_path(str(FOLDER / "serve.py"))["main"](TINY.split())


def test_it_serves_plain_generations_tokens_and_frees_pages(run_example, capsys, launched):
    run_example()
    report = capsys.readouterr().out
    assert "decode_kernel" in launched and "new tokens per second" in report
    assert int(re.findall(r"(\d+) of \d+ pages were forgotten", report)[0]) > 0
    assert int(re.findall(r"(\d+) of \d+ tokens are those", report)[0]) > 3


def test_it_fails_with_a_wrong_kernel(run_example, monkeypatch):
    decode = partial(forgetting_attn.forgetting_attn_decode, backend="reference")
    monkeypatch.setattr(forgetting_attn, "forgetting_attn_decode", lambda *x, **options: -9 * decode(*x, **options))
    with pytest.raises(SystemExit, match="differ from plain generation"):
        run_example()
