"""Programs written against the last release keep working, and so do the graphs that they exported."""

import json

import pytest

from ci.api_surface import breaks
from ci.layout import ROOT

RELEASED = json.loads((ROOT / "ci" / "released_api.json").read_text())


def test_nothing_released_is_lost_or_changed(run_python):
    result = run_python("-W", "ignore", "ci/api_surface.py", ROOT, hide_gpu=True)
    assert result.returncode == 0, result.stdout
    assert breaks(RELEASED, json.loads(result.stdout)) == []


def test_the_list_has_every_kind_of_entry():
    assert sum("::" in name for name in RELEASED) == 19
    kinds = {"fp8_index.api_topk:topk", "padded_attn.backends:SDPAImpl.forward", "kernel_shared:gpu_ms", "nox -s gpu"}
    assert kinds <= set(RELEASED)


@pytest.mark.parametrize(
    ("now", "is_break"),
    [
        (["x", "y=1", "z=2", "*, new=0", "*, key=None"], False),
        (["x", "z=2", "y=1", "*, key=None"], True),
        (["x", "y=2", "*, key=None"], True),
        (["x", "y=1", "*, key=None", "*, needed"], True),
        (["x", "y=1"], True),
        (None, True),
    ],
)
def test_only_optional_additions_pass(now, is_break):
    assert bool(breaks({"f": ["x", "y=1", "*, key=None"]}, {"f": now})) == is_break
    assert breaks({"f": now}, {}) == ["f is gone"]
