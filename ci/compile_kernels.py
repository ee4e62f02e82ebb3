"""Compiles one package's kernels for GPUs that need not be there.

The interpreter runs code that the compiler refuses. This also fails if a kernel needs too much shared memory, or has
one of the faults that `sass`, `barriers` and `loops` in `kernel_shared` look for.
"""

import argparse
import importlib
from collections.abc import Sequence

import triton

from kernel_shared.compile_only import GPUS, compiling_for
from kernel_shared.testing import compile_only_what_runs

from .kernel_calls import CALLS
from .layout import PACKAGES
from .tile_rows import unselected_rows


def compile_package(name: str, gpus: Sequence[str], every_row: bool) -> None:
    """A row is compiled for each of `gpus` that selects it. Given them all, `every_row` fails if none does."""
    package = importlib.import_module(name)
    compile_only_what_runs()
    with unselected_rows(name) as unselected:
        for gpu in gpus:
            with compiling_for(gpu, package) as usage:
                CALLS[name](package, every_row)
            for kernel, shared_memory, registers, spilled in usage:
                print(f"{gpu:6}{kernel:28}{shared_memory:7} B shared {registers:4} registers {spilled:5} B spilled")
    if every_row and set(gpus) == set(GPUS) and unselected:
        raise SystemExit(f"No call in ci/kernel_calls.py selects {', '.join(unselected.values())}.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Compile a package, and print what each kernel uses.")
    parser.add_argument("package", choices=PACKAGES)
    parser.add_argument("gpus", nargs="*", metavar="GPU", help=f"any of {', '.join(GPUS)}; the default is all")
    parser.add_argument("--every-row", action="store_true", help="every tile-table row, not just typical calls")
    options = parser.parse_intermixed_args()
    if unknown := set(options.gpus) - set(GPUS):
        parser.error(f"a GPU must be one of {', '.join(GPUS)}, got {', '.join(sorted(unknown))}")
    print(f"Compiling {options.package} with Triton {triton.__version__}", flush=True)
    compile_package(options.package, options.gpus or list(GPUS), options.every_row)


if __name__ == "__main__":
    main()
