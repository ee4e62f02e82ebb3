"""The packages' copies of the shared run-time code equal their source."""

from ci.layout import PACKAGES, ROOT, source_folder
from ci.sync_copies import CARRIED_BY, SOURCE, expected_copies


def test_copies_are_in_sync():
    copies = expected_copies().items()
    stale = [str(path.relative_to(ROOT)) for path, text in copies if not path.exists() or path.read_text() != text]
    assert not stale, "Edit the source of these copies instead, and run `nox -s sync`"


def test_every_shared_file_is_listed():
    files = {path.relative_to(SOURCE).as_posix() for path in SOURCE.rglob("*.py")}
    assert files - {"__init__.py", "_kernels/__init__.py"} == set(CARRIED_BY)


def test_no_copy_escapes_the_list():
    sources = [path for package in PACKAGES for path in source_folder(package).rglob("*.py")]
    assert {path for path in sources if path.read_text().startswith("# A copy of ")} == set(expected_copies())
