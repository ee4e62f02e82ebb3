import os
import re
import shutil
import subprocess
import sys

import pytest

from ci import environment
from ci.layout import ROOT


@pytest.fixture
def run_python():
    """Run a fresh Python in the checkout as a session does. Its errors are in `stdout` too."""

    def run(*arguments, hide_gpu=False, cwd=ROOT):
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=cwd,
            env=os.environ | environment.variables(hide_gpu=hide_gpu),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return run


@pytest.fixture
def readme_examples():
    """A README's `python` blocks as one script."""

    def join(readme):
        blocks = re.findall(r"^```python\n(.*?)^```$", (ROOT / readme).read_text(), re.MULTILINE | re.DOTALL)
        assert blocks, f"{readme} has no Python example"
        return "\n".join(blocks)

    return join


@pytest.fixture
def git_checkout(tmp_path):
    """Commit a package, as it is now, to a new repository. Returns its folder and the commit."""

    def make(package):
        if shutil.which("git") is None:
            pytest.skip("needs git")
        folder, ignored = tmp_path / "checkout", shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / "packages" / package, folder / "packages" / package, ignore=ignored)
        # A hook's variables, such as GIT_DIR, would send these commands to the real repository.
        variables = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
        git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], ["commit", "--message=test"], ["rev-parse", "HEAD"]):
            output = subprocess.check_output([*git, *command], env=variables, text=True)
        return folder, output.strip()

    return make
