"""The libraries that the benchmarks compare with. No package depends on them."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

PEER_DISTRIBUTIONS = (
    "fla-core",
    "liger-kernel",
    "fa3-fwd",
    "sgl-deep-gemm",
    "lmdeploy",
    "transformers",
    "diffusers",
    "trifast",
)


def lmdeploy_kernels(name: str) -> ModuleType:
    """Import one of lmdeploy's Triton kernel files alone, since the whole package needs its serving stack."""
    alias = "lmdeploy_cuda_kernels"
    if alias not in sys.modules:
        spec = importlib.util.find_spec("lmdeploy")
        if spec is None or not spec.submodule_search_locations:
            raise ModuleNotFoundError(name="lmdeploy")
        folder = ModuleType(alias)
        folder.__path__ = [str(Path(next(iter(spec.submodule_search_locations)), "pytorch", "kernels", "cuda"))]
        sys.modules[alias] = folder
    return importlib.import_module(f"{alias}.{name}")
