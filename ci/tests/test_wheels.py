"""Each package builds a wheel that is complete, and holds and needs nothing else."""

import email
import re
import zipfile

import pytest

from ci.layout import PACKAGES, ROOT, source_folder


@pytest.mark.parametrize("package", PACKAGES)
def test_wheel(run_python, tmp_path, package):
    build = run_python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT / "packages" / package)
    assert build.returncode == 0, build.stdout
    (path,) = tmp_path.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(path) as wheel:
        files = {name: wheel.read(name) for name in wheel.namelist()}
    (info,) = {name.partition("/")[0] for name in files if ".dist-info/" in name}

    source = source_folder(package)
    modules = {module.relative_to(source.parent).as_posix() for module in source.rglob("*.py")}
    assert {name for name in files if not name.startswith(info)} == modules | {f"{package}/py.typed"}
    assert files[f"{info}/licenses/LICENSE"] == (ROOT / "LICENSE").read_bytes()
    requirements = email.message_from_bytes(files[f"{info}/METADATA"]).get_all("Requires-Dist")
    assert {re.match(r"[\w-]+", line)[0] for line in requirements if "extra ==" not in line} == {"torch", "triton"}
