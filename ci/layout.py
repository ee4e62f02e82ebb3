"""Where things are in the repository."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = tuple(sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml")))
SUITES = ("shared", "ci", *PACKAGES)


def source_folder(package: str) -> Path:
    return ROOT / "packages" / package / "src" / package


def import_paths() -> list[Path]:
    """The folders from which every package imports without being installed."""
    return [ROOT / "shared" / "src", *(source_folder(package).parent for package in PACKAGES)]


def suite_folder(suite: str) -> Path:
    return (ROOT / "packages" if suite in PACKAGES else ROOT) / suite / "tests"


def typed_source_groups() -> list[list[str]]:
    """What mypy checks, relative to the root. Benchmark folders repeat file names, so each needs a run of its own."""
    scripts = [path for pattern in ("*.py", "ci/*.py", "examples/*.py") for path in sorted(ROOT.glob(pattern))]
    folders = [folder for kind in ("benchmarks", "examples") for folder in sorted(ROOT.glob(f"packages/*/{kind}"))]
    groups = [[*import_paths(), *scripts], *([folder] for folder in folders)]
    return [[str(path.relative_to(ROOT)) for path in group] for group in groups]
