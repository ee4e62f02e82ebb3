"""The set-up is quick to repeat, recovers from a failure, and destroys nothing of the user's."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import bootstrap


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """An empty checkout, in which the tools are recorded rather than run. The one named by `failing` fails."""
    machine = SimpleNamespace(tools=[], failing=None, venv=tmp_path / ".venv", requirements=tmp_path / "needs.txt")
    machine.requirements.write_text("torch==1\n")

    def call(command, **_):
        tool = command[command.index("-m") + 1]
        machine.tools.append(tool)
        if tool == "venv":
            Path(command[-1], "bin").mkdir()
            Path(command[-1], "bin", "python").touch()
        return 3 if tool == machine.failing else 0

    monkeypatch.setattr(bootstrap, "subprocess", SimpleNamespace(call=call))
    monkeypatch.setattr(bootstrap, "ROOT", tmp_path)
    monkeypatch.setattr(bootstrap, "REQUIREMENTS", machine.requirements)
    monkeypatch.setattr(sys, "argv", ["bootstrap.py", "test"])
    return machine


def test_a_second_run_installs_nothing(machine):
    assert (bootstrap.main(), bootstrap.main()) == (0, 0)
    assert machine.tools == ["venv", "pip", "nox", "nox"]


def test_new_requirements_update_the_same_environment(machine):
    bootstrap.main()
    machine.requirements.write_text("torch==2\n")
    bootstrap.main()
    assert machine.tools == ["venv", "pip", "nox", "pip", "nox"]


def test_an_environment_that_lost_its_python_is_rebuilt(machine):
    bootstrap.main()
    (machine.venv / "bin" / "python").unlink()
    bootstrap.main()
    assert machine.tools == ["venv", "pip", "nox"] * 2


@pytest.mark.parametrize("tool", ["venv", "pip"])
def test_an_unfinished_set_up_starts_afresh(machine, tool):
    machine.failing = tool
    with pytest.raises(SystemExit, match="run the same command again"):
        bootstrap.main()
    (machine.venv / "half_written").touch()
    machine.failing, machine.tools = None, []
    assert bootstrap.main() == 0
    assert machine.tools == ["venv", "pip", "nox"]
    assert not (machine.venv / "half_written").exists()


def test_the_users_own_environment_is_left_alone(machine):
    machine.venv.mkdir()
    (machine.venv / "pyvenv.cfg").touch()
    with pytest.raises(SystemExit, match="was not made by this script"):
        bootstrap.main()
    assert [path.name for path in machine.venv.iterdir()] == ["pyvenv.cfg"]


def test_a_failing_check_fails_the_command(machine):
    machine.failing = "nox"
    assert bootstrap.main() == 3


@pytest.mark.parametrize(
    ("version", "platform", "message"),
    [((3, 10, 4), "linux", r"Python 3\.11 or later, got 3\.10"), ((3, 12, 0), "darwin", "Linux only")],
)
def test_an_unsupported_machine_is_told_why(machine, monkeypatch, version, platform, message):
    monkeypatch.setattr(bootstrap, "sys", SimpleNamespace(version_info=version, platform=platform))
    with pytest.raises(SystemExit, match=message):
        bootstrap.main()
    assert not machine.venv.exists()
