"""The repository's tasks. `nox --list` shows them, and arguments after `--` go to the tool that a session runs."""

import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).resolve().parent))

from ci import environment, gpus, layout

# Sessions use the Python that runs nox and install nothing into it, so they work offline, on the torch that is there.
nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "types", "tests"]

each_package = nox.parametrize("package", layout.PACKAGES, ids=layout.PACKAGES)


def python(session: nox.Session, *arguments: str, hide_gpu: bool = False) -> None:
    session.run(sys.executable, *arguments, env=environment.variables(hide_gpu=hide_gpu))


def gpu_tests(session: nox.Session, package: str, *arguments: str) -> None:
    python(session, "-m", "ci.run_tests", "--suite", package, "--matching-gpu", "--", *arguments, *session.posargs)


def benchmark_script(session: nox.Session, package: str, default: str) -> None:
    """Run the script in the package's benchmarks folder that the first argument names, or else `default`."""
    named = session.posargs and session.posargs[0].endswith(".py")
    script, *arguments = session.posargs if named else [default, *session.posargs]
    python(session, f"packages/{package}/benchmarks/{script}", *arguments)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style and formatting with ruff."""
    python(session, "-m", "ruff", "check", *session.posargs)
    python(session, "-m", "ruff", "format", "--check")


@nox.session
def types(session: nox.Session) -> None:
    """Check everything but the tests with mypy."""
    for group in layout.typed_source_groups():
        python(session, "-m", "mypy", *group, *session.posargs)


@nox.session
@nox.parametrize("suite", layout.SUITES, ids=layout.SUITES)
def tests(session: nox.Session, suite: str) -> None:
    """Test on the CPU under Triton's interpreter, even if there is a GPU."""
    python(session, "-m", "ci.run_tests", "--suite", suite, "--", *session.posargs, hide_gpu=True)


@nox.session
@each_package
def gpu(session: nox.Session, package: str) -> None:
    """Test on the GPU that ci/gpus.py names for the package. Fails on any other."""
    gpu_tests(session, package)


@nox.session
@each_package
def quick(session: nox.Session, package: str) -> None:
    """Run the few GPU tests that take under a minute, compiling included."""
    # Collecting the other files would import transformers and the like, which takes longer than the tests.
    files = sorted(layout.suite_folder(package).glob("test_*.py"))
    gpu_tests(session, package, "-m", "quick", *(str(file) for file in files if "mark.quick" in file.read_text()))


@nox.session
@each_package
def properties(session: nox.Session, package: str) -> None:
    """Run 300 seeded random cases on the GPU."""
    gpu_tests(session, package, "-k", "test_properties", "--cases", "300")


@nox.session
@each_package
def memcheck(session: nox.Session, package: str) -> None:
    """Run every kernel under compute-sanitizer, on random cases and on bad page ids, positions and lengths."""
    python(session, "-m", "ci.memcheck", package, *session.posargs)


@nox.session
@each_package
def soak(session: nox.Session, package: str) -> None:
    """Look for races: compare thousands of runs of every kernel bit for bit, on the GPU. Takes --runs N."""
    python(session, "-m", "ci.soak", package, *session.posargs)


@nox.session
@each_package
def pytorch(session: nox.Session, package: str) -> None:
    """Check reruns bit for bit, CUDA graphs, side streams, opcheck and torch.compile on the GPU."""
    gpu_tests(session, package, "-k", "reruns or graph or side_stream or opcheck or compile")


@nox.session
def all_tests(session: nox.Session) -> None:
    """Run every suite at once, on whatever GPU there is, or else under the interpreter."""
    python(session, "-m", "ci.run_tests", "--", *session.posargs)


@nox.session
@each_package
def benchmarks(session: nox.Session, package: str) -> None:
    """Time the kernel beside its peers. Takes --only REGEX or --save."""
    benchmark_script(session, package, "bench.py")


@nox.session
def portable_speed(session: nox.Session) -> None:
    """Time every function beside PyTorch, with the tiles of a consumer card. Takes --only REGEX or --save."""
    python(session, "-m", "ci.bench_portable", *session.posargs)


@nox.session
@each_package
def tune(session: nox.Session, package: str) -> None:
    """Time candidate rows for the tile tables. Takes --only REGEX."""
    benchmark_script(session, package, "tune.py")


@nox.session
def demo(session: nox.Session) -> None:
    """Check each kernel against its reference, and time both."""
    python(session, "examples/demo.py", *session.posargs)


@nox.session
@each_package
def compiles(session: nox.Session, package: str) -> None:
    """Compile typical calls for GPUs that need not be there. Takes their names, such as sm80 sm100."""
    python(session, "-m", "ci.compile_kernels", package, *session.posargs)


@nox.session
@nox.parametrize("triton", list(gpus.TRITONS.values()), ids=gpus.TRITONS)
@each_package
def every_row(session: nox.Session, package: str, triton: str) -> None:
    """Compile every tile-table row for sm80 to sm120. Downloads that Triton into .nox, if it is not there yet."""
    folder = layout.ROOT / ".nox" / f"triton-{triton}"
    if not folder.exists():
        partial = f"{folder}.partial"
        python(session, "-m", "pip", "install", "--no-deps", "--upgrade", "--target", partial, f"triton=={triton}")
        Path(partial).rename(folder)
    command = sys.executable, "-m", "ci.compile_kernels", package, "--every-row", *session.posargs
    session.run(*command, env=environment.variables(first_path=folder))


@nox.session
def workflow(session: nox.Session) -> None:
    """Check the GitHub workflow with actionlint, which must be on the PATH."""
    session.run("actionlint", *session.posargs)


@nox.session
@each_package
def vendor(session: nox.Session, package: str) -> None:
    """Copy a kernel into another project, with its licence and commit. Takes the folder to create."""
    folders = (str(Path(session.invoked_from, folder)) for folder in session.posargs)
    python(session, "-m", "ci.vendor", package, *folders)


@nox.session
def report(session: nox.Session) -> None:
    """Rewrite the tables of docs/performance.md, and the chart, from the saved benchmark results."""
    python(session, "-m", "ci.report")


@nox.session
def sync(session: nox.Session) -> None:
    """Rewrite the packages' copies of the shared run-time code."""
    python(session, "-m", "ci.sync_copies")
