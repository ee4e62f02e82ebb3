"""The packages' copies of the shared run-time code equal their source."""

from ci.layout import PACKAGES, ROOT
from ci.sync_copies import existing_copies, expected_copies


def test_copies_are_in_sync():
    copies = expected_copies().items()
    stale = [str(path.relative_to(ROOT)) for path, text in copies if not path.exists() or path.read_text() != text]
    assert not stale, "Edit the source of these copies instead, and run `nox -s sync`"


def test_the_common_folder_holds_the_copies_and_nothing_else():
    sources = [path for package in PACKAGES for path in (ROOT / "packages" / package).rglob("*.py")]
    marked = {path for path in sources if path.read_text().startswith("# A copy of ")}
    assert marked == existing_copies() == set(expected_copies())
