"""The published tables show the saved results."""

from ci.layout import ROOT
from ci.report import PAGE, expected_page


def test_tables_are_current():
    assert PAGE.read_text() == expected_page(), "Run `nox -s report`"


def test_every_result_has_a_table():
    folders = {
        file.parent.relative_to(ROOT).as_posix() for file in ROOT.glob("packages/*/benchmarks/results/**/*.json")
    }
    assert folders
    assert not [folder for folder in folders if f"<!-- results: {folder} " not in PAGE.read_text()]
