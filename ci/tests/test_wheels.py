"""Each package builds a wheel that is complete, and holds and needs nothing else."""

import email
import importlib
import re
import zipfile

import pytest

from ci.index_readme import without_relative_links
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
    metadata = email.message_from_string(files[f"{info}/METADATA"].decode())
    assert metadata["Version"] == importlib.import_module(package).__version__
    assert metadata.get_payload().startswith(f"# {package}\n")
    assert not re.findall(r'(?:\]\(|(?:src|href)=")(?!#|https://)[^)"]*', metadata.get_payload()), (
        "links that an index breaks"
    )
    requirements = metadata.get_all("Requires-Dist")
    assert {re.match(r"[\w-]+", line)[0] for line in requirements if "extra ==" not in line} == {"torch", "triton"}


def test_a_readmes_links_are_rewritten_for_an_index():
    kept = "[here](#limits) [web](https://example.invalid) `f[0](x)`\n```python\nf[0](x)\n```\n"
    readme = kept + "[the `[B]`\nrows](../../docs/a.md#b) ![Speed](c.svg)"
    assert without_relative_links(readme, "packages/p", None) == (
        kept + "the `[B]`\nrows (`docs/a.md`) Speed (`packages/p/c.svg`)"
    )
    root = "https://example.invalid/blob/v1"
    assert without_relative_links(readme, "packages/p", f"{root}/packages/p") == (
        kept + f"[the `[B]`\nrows]({root}/docs/a.md#b) ![Speed]({root}/packages/p/c.svg?raw=true)"
    )
