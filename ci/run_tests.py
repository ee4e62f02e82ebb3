"""Starts pytest on one suite or on all, with as many workers as the machine can hold."""

import argparse
import importlib.util
import os
import sys

import pytest
import torch

from kernel_shared import device_info

from .gpus import Card, check_card
from .layout import ROOT, SUITES, suite_folder

# Workers share the card, and the tests beyond 2^31 elements hold several GiB each.
_GPU_BYTES_PER_WORKER = 12 << 30
_MOST_CPU_WORKERS = 8


def visible_card() -> Card | None:
    if not torch.cuda.is_available():
        return None
    info = device_info(torch.device("cuda", 0))
    return Card(torch.cuda.get_device_name(0), info.vendor, info.capability)


def parallel_options() -> list[str]:
    if importlib.util.find_spec("xdist") is None:
        return []
    most = _MOST_CPU_WORKERS
    if torch.cuda.is_available():
        most = max(1, torch.cuda.get_device_properties(0).total_memory // _GPU_BYTES_PER_WORKER)
    return ["--numprocesses=auto", f"--maxprocesses={most}", "--dist=worksteal"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=SUITES, help="the default is every suite")
    parser.add_argument("--matching-gpu", action="store_true", help="fail unless the GPU is the one in ci/gpus.py")
    parser.add_argument("pytest_arguments", nargs="*")
    options = parser.parse_args()

    arguments = parallel_options()
    if options.matching_gpu:
        if options.suite is None:
            parser.error("--matching-gpu needs --suite")
        check_card(options.suite, visible_card())
        arguments.append("--require-gpu")
    if options.suite is not None:
        folder = suite_folder(options.suite).relative_to(ROOT)
        if not (ROOT / folder).is_dir():
            raise SystemExit(f"{options.suite} has no tests: {folder} is missing.")
        # As the default rather than an argument, so that a file named by the caller narrows the run.
        arguments += ["--override-ini", f"testpaths={folder}"]
    os.chdir(ROOT)
    # Each worker would otherwise start a thread for every core.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    return pytest.main([*arguments, *options.pytest_arguments])


if __name__ == "__main__":
    sys.exit(main())
