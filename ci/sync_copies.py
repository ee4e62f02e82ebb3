"""Rewrites each package's copies of the shared run-time code, and of the build hook."""

from collections.abc import Sequence
from pathlib import Path

from .layout import PACKAGES, ROOT, source_folder

SOURCE = ROOT / "shared" / "src" / "kernel_shared" / "copied"
_BUILD_HOOK = "hatch_build.py"
_ATTENTION = ("forgetting_attn", "padded_attn")
_WITH_HOPPER_KERNELS = (*_ATTENTION, "fp8_index", "fused_softmax")
_SOFTMAX = ("early_start", "logits", "pairs", "softmax", "splits")
CARRIED_ONLY_BY = {
    "attention/__init__.py": _WITH_HOPPER_KERNELS,
    "attention/heads.py": _WITH_HOPPER_KERNELS,
    **{f"attention/{name}.py": (*_ATTENTION, "fp8_index") for name in _SOFTMAX},
    "attention": _ATTENTION,
    "cancellation.py": ("fp8_index", "fused_softmax", "padded_attn"),
    "copies.py": _WITH_HOPPER_KERNELS,
    "gluon.py": _WITH_HOPPER_KERNELS,
    "layouts.py": _WITH_HOPPER_KERNELS,
    "rings.py": _WITH_HOPPER_KERNELS,
    "strides.py": (*_ATTENTION, "fused_softmax"),
}
"""By file or folder, of which the first that fits counts. Every package carries the rest."""


def _carriers(file: Path) -> Sequence[str]:
    return next((names for path, names in CARRIED_ONLY_BY.items() if file.is_relative_to(SOURCE / path)), PACKAGES)


def expected_copies() -> dict[Path, str]:
    """The path of every copy, and the text that it should hold."""
    sources = {
        source_folder(package) / "_common" / file.relative_to(SOURCE): file
        for file in sorted(SOURCE.rglob("*.py"))
        for package in _carriers(file)
    }
    # A package builds from its own folder alone.
    sources |= {ROOT / "packages" / package / _BUILD_HOOK: ROOT / "ci" / "index_readme.py" for package in PACKAGES}
    return {
        copy: f"# A copy of {file.relative_to(ROOT).as_posix()}. Edit that file and run `nox -s sync`.\n"
        + file.read_text()
        for copy, file in sources.items()
    }


def existing_copies() -> set[Path]:
    common = {path for package in PACKAGES for path in (source_folder(package) / "_common").rglob("*.py")}
    return common | set(ROOT.glob(f"packages/*/{_BUILD_HOOK}"))


def main() -> None:
    expected = expected_copies()
    for path in existing_copies() - set(expected):
        path.unlink()
        print(f"Removed {path.relative_to(ROOT)}")
    for path, text in expected.items():
        if not path.exists() or path.read_text() != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            print(f"Wrote {path.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
