"""The `vendor` session makes a working, traceable copy, and overwrites nothing."""

import shutil

import pytest

from ci.layout import ROOT, source_folder
from ci.vendor import vendor

BESIDE_THE_ORIGINAL = """
import torch, rotary
from project import rope

x, table = torch.randn(3, 2, 8), torch.randn(3, 8)
assert rope.apply_rotary_pos_emb is not rotary.apply_rotary_pos_emb
assert rope.apply_rotary_pos_emb(x, x, table, table)[0].equal(rotary.apply_rotary_pos_emb(x, x, table, table)[0])
"""


def test_the_session(run_python, tmp_path):
    (tmp_path / "project").mkdir()
    # A relative path starts from where nox was run.
    result = run_python(
        "-m", "nox", "-f", ROOT / "noxfile.py", "-s", "vendor(rotary)", "--", "project/rope", cwd=tmp_path
    )
    assert result.returncode == 0, result.stdout
    assert [path.name for path in (tmp_path / "project").iterdir()] == ["rope"]
    assert (tmp_path / "project/rope/LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    result = run_python("-c", BESIDE_THE_ORIGINAL, cwd=tmp_path)
    assert result.returncode == 0, result.stdout


def test_the_origin_names_the_commit(git_checkout, tmp_path):
    checkout, commit = git_checkout("rotary")
    source = checkout / "packages/rotary/src/rotary"

    def origin(name):
        vendor(source, tmp_path / name)
        return (tmp_path / name / "ORIGIN.txt").read_text().splitlines()

    assert f"Commit: {commit}" in origin("clean")
    (source / "api.py").write_text("")
    assert f"Commit: {commit}, with uncommitted changes" in origin("edited")
    shutil.rmtree(checkout / ".git")
    assert origin("unpacked")[2].startswith("Commit: unknown")


@pytest.mark.parametrize(
    ("name", "message"),
    [("mine", "exists"), ("my-rope", "could not import"), ("class", "could not import"), ("no/rope", "not a folder")],
)
def test_refusals(tmp_path, name, message):
    (tmp_path / "mine").mkdir()
    with pytest.raises(SystemExit, match=message):
        vendor(source_folder("rotary"), tmp_path / name)
    assert list(tmp_path.rglob("*")) == [tmp_path / "mine"]
