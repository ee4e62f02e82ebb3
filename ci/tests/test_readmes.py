"""The README's Python examples run in a fresh process. `test_installs.py` runs those of the packages."""


def test_examples_run(run_python, readme_examples, tmp_path):
    result = run_python("-c", readme_examples("README.md"), cwd=tmp_path)
    assert result.returncode == 0, result.stdout
