"""Sets up .venv on a machine that has only Python, then runs the demo or the tests in it."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
REQUIREMENTS = ROOT / "requirements-dev.txt"
OLDEST_PYTHON = (3, 11)
SESSIONS = {"setup": [], "demo": ["demo"], "test": ["lint", "types", "all_tests"]}
# It marks a folder as this script's. It is empty during a set-up, and holds the requirements once they are installed.
RECEIPT = "bootstrap-receipt.txt"


def check_platform() -> None:
    if sys.version_info < OLDEST_PYTHON:
        raise SystemExit("This needs Python {}.{} or later, got {}.{}.".format(*OLDEST_PYTHON, *sys.version_info))
    if not sys.platform.startswith("linux"):
        raise SystemExit(f"Triton is published for Linux only, and this is {sys.platform}. Use a container or WSL.")


def set_up(venv: Path, requirements: Path) -> Path:
    """Bring `venv` up to date with `requirements`, and return its Python."""
    python, receipt = venv / "bin" / "python", venv / RECEIPT
    venv.mkdir(exist_ok=True)
    if not receipt.exists() and any(venv.iterdir()):
        raise SystemExit(
            f"{venv} was not made by this script, which will not overwrite it. Either move it away, "
            f"or install {requirements.name} into it and run nox yourself."
        )
    receipt.touch()
    wanted, installed = requirements.read_text(), receipt.read_text()
    if installed == wanted and python.exists():
        return python

    receipt.write_text("")
    # After an interruption pip may take a half-written package for an installed one, so start afresh.
    if not installed or not python.exists():
        _clear(venv, keep=receipt)
        _step(f"Creating {venv}", [sys.executable, "-m", "venv", str(venv)])
    # With -I, a package on PYTHONPATH does not count as installed.
    pip = [str(python), "-I", "-m", "pip", "--disable-pip-version-check"]
    _step(f"Installing {requirements.name}", [*pip, "install", "--requirement", str(requirements)])
    receipt.write_text(wanted)
    return python


def _clear(folder: Path, keep: Path) -> None:
    for path in set(folder.iterdir()) - {keep}:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _step(description: str, command: "list[str]") -> None:  # Quoted, so that an old Python reaches the version check.
    print(description, flush=True)
    if subprocess.call(command) != 0:
        raise SystemExit(f"{description} failed, for the reason above. Put that right and run the same command again.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "command",
        choices=list(SESSIONS),
        help="setup: only install; demo: check and time each kernel; test: run the linters and every test",
    )
    command = parser.parse_args().command
    check_platform()
    import fcntl  # Windows lacks it.

    with REQUIREMENTS.open() as lock:
        # A second run would mistake a set-up in progress for an interrupted one.
        fcntl.flock(lock, fcntl.LOCK_EX)
        python = set_up(ROOT / ".venv", REQUIREMENTS)
    if not SESSIONS[command]:
        return 0
    return subprocess.call([str(python), "-m", "nox", "--sessions", *SESSIONS[command]], cwd=ROOT)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Interrupted. It is safe to run the same command again.")
