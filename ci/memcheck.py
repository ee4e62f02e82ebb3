"""Runs a package's random and bad-value tests under compute-sanitizer, and fails unless they launch every kernel."""

import argparse
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence

import pytest
import torch

from kernel_shared import device_info
from kernel_shared.draws import FORMS
from kernel_shared.testing import recorded_compiles

from .gpus import check_card
from .layout import PACKAGES, source_folder, suite_folder
from .run_tests import visible_card

# No CUDA graph can be captured while the caching allocator is off.
_SELECTION = ["-k", "(test_properties or test_bad_values or test_direct) and not graph", "--cases", str(FORMS)]


def kernel_names(package: str, hopper: bool) -> set[str]:
    pattern = r"^def (\w+_kernel(?:_sm90)?)\(" if hopper else r"^def (\w+_kernel)\("
    files = [*source_folder(package).glob("*/kernels/*.py"), *source_folder(package).glob("_common/attention/**/*.py")]
    return {name for file in files for name in re.findall(pattern, file.read_text(), re.MULTILINE)}


def sanitized(python_arguments: Sequence[str]) -> int:
    """Run Python under memcheck, and return a status that is 0 only if it succeeded without a stray access."""
    tool = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    if tool is None:
        raise SystemExit("compute-sanitizer is not on the PATH. It comes with the CUDA toolkit.")
    # PyTorch's own kernels have mangled names. It also probes for driver functions, which would count as errors.
    options = ["--tool=memcheck", "--error-exitcode=1", "--kernel-name-exclude=kns=_ZN", "--report-api-errors=no"]
    # In the allocator's large blocks, an access outside a tensor would look valid.
    variables = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return subprocess.call([tool, *options, sys.executable, *python_arguments], env=variables)


def _test_every_kernel(package: str) -> int:
    with recorded_compiles() as launched:
        status = pytest.main([str(suite_folder(package)), "--require-gpu", *_SELECTION])
    names = {name.rpartition(".")[2] for name in launched}
    if missed := kernel_names(package, device_info(torch.device("cuda", 0)).is_hopper) - names:
        raise SystemExit(f"No test launched {', '.join(sorted(missed))}.")
    print(f"Checked {', '.join(sorted(names))}")
    return status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", choices=PACKAGES)
    parser.add_argument("--inside", action="store_true", help="run the tests; the sanitizer is already watching")
    options = parser.parse_args()
    if options.inside:
        return _test_every_kernel(options.package)
    check_card(options.package, visible_card())
    # This fills Triton's cache from several processes, which is far quicker than compiling under the sanitizer.
    status = subprocess.call([sys.executable, "-m", "ci.run_tests", "--suite", options.package, "--", *_SELECTION])
    return status or sanitized(["-m", "ci.memcheck", options.package, "--inside"])


if __name__ == "__main__":
    sys.exit(main())
