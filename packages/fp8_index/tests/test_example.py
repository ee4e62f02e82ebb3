"""The example selects nearly what transformers does."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.gpu
def test_prefill_and_decode_overlap_with_transformers():
    pytest.importorskip("transformers.models.deepseek_v32")
    overlaps = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "prefill_and_decode.py"))["main"]()
    assert overlaps["prefill"] > 0.95
    assert overlaps["decode"] > 0.95
