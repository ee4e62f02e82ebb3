import os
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
