"""Each package installs alone, by each documented route, changes nothing else, and then runs its README."""

import json
import os
import re
import shutil
import site
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from ci.layout import PACKAGES, ROOT, source_folder

ALONE = """
import importlib.util, pathlib, sys, {package}
assert pathlib.Path({package}.__file__).is_relative_to(sys.prefix), {package}.__file__
assert pathlib.Path({package}.__file__).with_name("py.typed").exists()
assert not [name for name in {others} if importlib.util.find_spec(name)]
"""


@pytest.fixture
def users_python(tmp_path):
    """Run Python in a new environment that already has this one's torch and Triton, and nothing of the checkout."""
    folder = tmp_path / "environment"
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    # Links leave out any of the checkout's packages that the developer has installed.
    for existing in (*site.getsitepackages(), site.getusersitepackages()):
        for path in Path(existing).glob("*"):
            ours = re.split(r"[-.]", path.name)[0] in (*PACKAGES, "kernel_shared") or path.suffix == ".pth"
            if not ours and not (packages / path.name).exists():
                (packages / path.name).symlink_to(path)
    variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}

    def run(*arguments):
        command = [folder / "bin" / "python", *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    return run


@pytest.mark.parametrize("route", ["wheel", "sdist", "git"])
@pytest.mark.parametrize("package", PACKAGES)
def test_install(run_python, users_python, git_checkout, readme_examples, tmp_path, package, route):
    if route == "git":
        source = f"git+{git_checkout(package)[0].as_uri()}#subdirectory=packages/{package}"
    else:
        build = run_python(
            "-m", "hatchling", "build", "-t", route, "-d", tmp_path / "dist", cwd=ROOT / "packages" / package
        )
        assert build.returncode == 0, build.stdout
        (source,) = (tmp_path / "dist").iterdir()
    offline = "--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"
    users_python("-m", "pip", "install", *offline, "--no-compile", "--report", "report.json", source)
    installed = json.loads((tmp_path / "report.json").read_text())["install"]
    assert [each["metadata"]["name"].replace("-", "_") for each in installed] == [package]

    others = sorted({"kernel_shared", *PACKAGES} - {package})
    users_python("-c", ALONE.format(package=package, others=others) + readme_examples(f"packages/{package}/README.md"))


@pytest.mark.parametrize("package", PACKAGES)
def test_a_copied_folder(users_python, readme_examples, tmp_path, package):
    shutil.copytree(source_folder(package), tmp_path / package)
    users_python("-c", readme_examples(f"packages/{package}/README.md"))
