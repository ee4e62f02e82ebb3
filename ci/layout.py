"""Where things are in the repository."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = tuple(sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml")))


def source_folder(package: str) -> Path:
    return ROOT / "packages" / package / "src" / package


def import_paths() -> list[Path]:
    """The folders from which every package imports without being installed."""
    return [ROOT / "shared" / "src", *(source_folder(package).parent for package in PACKAGES)]
