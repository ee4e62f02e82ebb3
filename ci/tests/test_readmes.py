"""The READMEs' Python examples run, as a reader would run them: in order, in a fresh process."""

import re

import pytest

from ci.layout import PACKAGES, ROOT


@pytest.mark.parametrize("readme", ["README.md", *(f"packages/{package}/README.md" for package in PACKAGES)])
def test_examples_run(run_python, tmp_path, readme):
    blocks = re.findall(r"^```python\n(.*?)^```$", (ROOT / readme).read_text(), re.MULTILINE | re.DOTALL)
    assert blocks, f"{readme} has no Python example"
    script = tmp_path / "readme_examples.py"
    script.write_text("\n".join(blocks))
    result = run_python(script, cwd=tmp_path)
    assert result.returncode == 0, result.stdout
