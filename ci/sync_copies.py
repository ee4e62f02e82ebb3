"""Rewrites each package's copies of the shared run-time code."""

from pathlib import Path

from .layout import PACKAGES, ROOT, source_folder

SOURCE = ROOT / "shared" / "src" / "kernel_shared" / "copied"
_ATTENTION = ("forgetting_attn", "padded_attn")
CARRIED_BY = {
    "_device.py": PACKAGES,
    "_dispatch.py": PACKAGES,
    "_interpreter.py": PACKAGES,
    "_transforms.py": PACKAGES,
    "_arguments.py": PACKAGES,
    "_overlap.py": ("fused_softmax", "rotary"),
    "_shortcuts.py": ("fp8_index", "fused_softmax", "padded_attn", "rotary"),
    "_gluon.py": (*_ATTENTION, "fp8_index"),
    "_heads.py": _ATTENTION,
    "_views.py": _ATTENTION,
    "_pipelines.py": _ATTENTION,
    "_kernels/tiles.py": _ATTENTION,
    **{f"_kernels/sm90/{path.name}": _ATTENTION for path in sorted(SOURCE.glob("_kernels/sm90/*.py"))},
}


def expected_copies() -> dict[Path, str]:
    """The path of every copy, and the text that it should hold."""
    return {
        source_folder(package) / name: (
            f"# A copy of {(SOURCE / name).relative_to(ROOT).as_posix()}. Edit that file and run `nox -s sync`.\n"
            + (SOURCE / name).read_text()
        )
        for name, packages in CARRIED_BY.items()
        for package in packages
    }


def main() -> None:
    for path, text in expected_copies().items():
        if not path.exists() or path.read_text() != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            print(f"Wrote {path.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
