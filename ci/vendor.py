"""Copies one kernel's source into another project, with its licence and the commit that it came from."""

import argparse
import keyword
import re
import shutil
import subprocess
import tempfile
import tomllib
from pathlib import Path

from .layout import PACKAGES, source_folder


def _git(folder: Path, *arguments: str) -> str:
    return subprocess.check_output(["git", "-C", str(folder), *arguments], text=True, stderr=subprocess.DEVNULL).strip()


def _describe_commit(source: Path) -> str:
    try:
        # An unpacked archive may lie inside some other repository, whose commit would mean nothing.
        _git(source, "ls-files", "--error-unmatch", "__init__.py")
        commit, changes = _git(source, "rev-parse", "HEAD"), _git(source, "status", "--porcelain", ".")
    except (OSError, subprocess.CalledProcessError):
        return "unknown, because the source was not in a git checkout"
    return f"{commit}, with uncommitted changes" if changes else commit


def vendor(source: Path, destination: Path) -> None:
    """`source` is a package's `src/<name>`. `destination` becomes the copy, and must not exist."""
    if not destination.name.isidentifier() or keyword.iskeyword(destination.name):
        raise SystemExit(f"Python could not import a folder named {destination.name!r}. Choose an identifier.")
    if destination.exists() or destination.is_symlink():
        raise SystemExit(f"{destination} exists. Name the new folder itself, or remove the old copy first.")
    if not destination.parent.is_dir():
        raise SystemExit(f"{destination.parent} is not a folder.")
    if destination.resolve().is_relative_to(source.resolve()):
        raise SystemExit(f"{destination} lies inside the folder that is being copied.")
    package = source.parent.parent
    project = tomllib.loads((package / "pyproject.toml").read_text())["project"]
    origin = {
        "Package": project["name"],
        "Version": re.findall(r'^__version__ = "(.+)"', (source / "__init__.py").read_text(), re.MULTILINE)[0],
        "Commit": _describe_commit(source),
        "Requires": ", ".join(project["dependencies"]),
    }
    # An interrupted run leaves no half of a copy under the wanted name.
    with tempfile.TemporaryDirectory(dir=destination.parent) as staging:
        copy = Path(shutil.copytree(source, Path(staging, "copy"), ignore=shutil.ignore_patterns("__pycache__")))
        shutil.copy(package / "LICENSE", copy)
        (copy / "ORIGIN.txt").write_text("".join(f"{field}: {value}\n" for field, value in origin.items()))
        copy.rename(destination)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", choices=PACKAGES)
    parser.add_argument("destination", type=Path, help="the folder to create, such as ~/project/kernels/rope")
    options = parser.parse_args()
    try:
        vendor(source_folder(options.package), options.destination)
    except OSError as error:
        raise SystemExit(f"Could not write {options.destination}: {error}") from None
    print(f"Copied {options.package} to {options.destination}")


if __name__ == "__main__":
    main()
