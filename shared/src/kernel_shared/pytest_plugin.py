"""Runs the same tests on a GPU if there is one, and under Triton's interpreter if not.

Markers: `gpu` for a test that needs a real GPU, such as one at full size. `quick` and `reruns` put a test in the
nox sessions `quick` and `pytorch`. Fixtures: `device`, `backend`, `launched`, and `draws` for a property test.
"""

import itertools
import os
from collections import Counter
from collections.abc import Iterator

import pytest
import torch

from .draws import Draws
from .testing import compile_only_what_runs, forget_prepared_calls, imitate_consumer_card, watch_launches

_SLOWEST_FILES = 10

ON_GPU = torch.cuda.is_available()
# Triton reads this when it is first imported, which a conftest.py may do before any hook has run.
os.environ["TRITON_INTERPRET"] = "0" if ON_GPU else "1"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--require-gpu", action="store_true", help="fail, rather than interpret, if there is no GPU")
    parser.addoption("--portable", action="store_true", help="on any GPU, run the kernels and tiles of a consumer card")
    parser.addoption("--cases", type=int, default=4, help="how many seeds each property test runs")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: needs a real GPU")
    config.addinivalue_line("markers", "quick: part of the subset that takes under a minute on a GPU")
    config.addinivalue_line("markers", "reruns: compares 20 runs on a GPU bit for bit")
    config.addinivalue_line("filterwarnings", "ignore:.*deterministic.*:UserWarning")
    if ON_GPU:
        return
    if config.getoption("--require-gpu"):
        raise pytest.UsageError("--require-gpu was given, but torch sees no GPU")
    from . import gluon_model, interpreter

    interpreter.install()
    gluon_model.install()


def pytest_report_header() -> str:
    import triton

    where = torch.cuda.get_device_name() if ON_GPU else "Triton's interpreter (no GPU)"
    return f"kernels run on: {where}; torch {torch.__version__}, Triton {triton.__version__}"


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    """Say where the time went, by suite and by file. Parallel workers' times add up."""
    files: Counter[str] = Counter()
    suites: Counter[str] = Counter()
    for report in itertools.chain.from_iterable(terminalreporter.stats.values()):
        if isinstance(report, pytest.TestReport):
            files[report.fspath] += report.duration  # type: ignore[assignment]
            suites[report.fspath.partition("/tests/")[0]] += report.duration  # type: ignore[assignment]
    if len(files) > _SLOWEST_FILES:
        terminalreporter.section("seconds by suite, and the slowest files")
        for name, seconds in (*suites.most_common(), *files.most_common(_SLOWEST_FILES)):
            terminalreporter.write_line(f"{seconds:6.0f}  {name}")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "draws" in metafunc.fixturenames:
        metafunc.parametrize("draws", range(metafunc.config.getoption("--cases")), indirect=True, ids="seed{}".format)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if not ON_GPU and item.get_closest_marker("gpu"):
        pytest.skip("needs a GPU")
    if item.config.getoption("--portable"):
        imitate_consumer_card()


@pytest.fixture
def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if ON_GPU else torch.device("cpu")


@pytest.fixture(params=["triton", "reference"])
def backend(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture
def launched(monkeypatch: pytest.MonkeyPatch) -> list[str]:
    """Gains the name of each kernel that the test launches."""
    names: list[str] = []
    watch_launches(names.append, monkeypatch)
    return names


@pytest.fixture
def draws(request: pytest.FixtureRequest) -> Draws:
    return Draws(request.param)


@pytest.fixture(autouse=True)
def _seeded_with_poisoned_memory() -> Iterator[None]:
    torch.manual_seed(0)
    forget_prepared_calls()
    compile_only_what_runs()
    # In this mode `torch.empty` fills with NaN, or the largest integer, so an unwritten element cannot pass by luck.
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
    if ON_GPU:
        torch.cuda.empty_cache()  # Parallel workers share the card.
