# A copy of shared/src/kernel_shared/copied/internals.py. Edit that file and run `nox -s sync`.
"""The private names of torch and Triton that calls rely on. Look here first when a new release breaks something.

Triton is imported at the first launch. With a release that is not listed here, launches take its public route.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active as in_torch_func
from torch._C import _has_storage as has_storage
from torch._C import _is_any_autocast_enabled as in_any_autocast
from torch._C._functorch import TransformType, get_interpreter_stack
from torch._functorch.utils import enable_single_level_autograd_function
from torch._library.autograd import make_autograd_impl
from torch._library.custom_ops import CustomOpDef
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction as SingleLevelFunction
from torch.utils._pytree import tree_map

__all__ = [
    "CustomOpDef",
    "SingleLevelFunction",
    "enable_single_level_autograd_function",
    "has_storage",
    "in_any_autocast",
    "in_torch_func",
    "tree_map",
]

STREAM = object()
"""Among the arguments of a direct launch, it stands for the current stream's handle."""

_KNOWN_TRITONS = ("3.6", "3.7", "3.8", "3.9")


@dataclass(frozen=True, slots=True)
class TensorMap:
    """Among the arguments of a direct launch, it stands for `encode_tensor_map(the address of base, layout)`."""

    base: Tensor
    layout: tuple[Any, ...]


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def in_tracer_or_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def in_functionalize() -> bool:
    """Whether `torch.func.functionalize` is active. The compiler's own functionalisation does not count."""
    transforms = None if torch.compiler.is_compiling() else get_interpreter_stack()
    return any(transform.key() == TransformType.Functionalize for transform in transforms or ())


def settings() -> tuple[bool, bool, str, bool]:
    """The switches that preparing a call may read. Torch's public getters take several times as long."""
    return (
        torch.is_grad_enabled(),
        torch._C._get_deterministic_algorithms(),
        torch._C._get_fp32_precision_getter("cuda", "matmul"),
        _has_launch_hooks(),
    )


def _has_launch_hooks() -> bool:
    """Whether a profiler wants to hear of Triton's launches. Each knob holds a chain of hooks, one hook, or `None`."""
    runtime = getattr(sys.modules.get("triton.knobs"), "runtime", None)
    if runtime is None:
        return False
    before, after = runtime.launch_enter_hook, runtime.launch_exit_hook
    return bool(getattr(before, "calls", before) or getattr(after, "calls", after))


def allocator(like: Tensor, device: torch.device) -> Callable[[], Tensor]:
    """Makes empty tensors of one layout. `device` must be current at each call."""
    layout = tuple(like.shape), like.stride()
    # Only the public function fills new memory, as deterministic mode asks. It takes three times as long.
    if device.type == "cuda" and not torch.are_deterministic_algorithms_enabled():
        return functools.partial(torch._C._dynamo.guards._empty_strided_cuda, *layout, like.dtype)  # type: ignore[attr-defined]
    return functools.partial(torch.empty_strided, *layout, dtype=like.dtype, device=device)


def storage_id(tensor: Tensor) -> int:
    """The same for all views of one allocation, even on the meta device, where there are no addresses."""
    return tensor.untyped_storage()._cdata


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the Python wrapper that prepares for `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def parse_schema(schema: str) -> torch.FunctionSchema:
    return torch._C.parse_schema(schema)


def schema_of(op: CustomOpDef) -> torch.FunctionSchema:
    return op._opoverload._schema


def register_kernel(op: CustomOpDef, dispatch_key: str, kernel: Callable[..., Any]) -> None:
    """`kernel` takes the set of dispatch keys, and then the operator's arguments."""
    op._lib.impl(op._name, kernel, dispatch_key, with_keyset=True)


def stock_autograd_kernel(op: CustomOpDef) -> Callable[..., Any]:
    return make_autograd_impl(op._opoverload, op)


def any_requires_grad(*arguments: object) -> bool:
    return torch._C._any_requires_grad(*arguments)


def call_below_autograd(op: CustomOpDef, keyset: torch.DispatchKeySet, *arguments: Any) -> Any:
    # A function's forward pass turns both kinds of derivative off, but the transforms further out need them.
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True), torch._C._AutoDispatchBelowAutograd():
        return op._opoverload.redispatch(keyset & torch._C._after_autograd_keyset, *arguments)


def current_stream(gpu: int) -> int:
    return torch._C._cuda_getCurrentRawStream(gpu)


def current_gpu() -> int:
    return torch._C._cuda_getDevice()


@functools.cache
def is_known_triton() -> bool:
    import triton

    return ".".join(triton.__version__.split(".")[:2]) in _KNOWN_TRITONS


def variant_of(kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Hashable:
    """All that Triton compiles a kernel for on the current GPU, found in a third of the time of its own look-up."""
    from triton.runtime import driver

    specialize = kernel.device_caches[driver.active.get_current_device()][-1]  # One for each kernel and GPU.
    return specialize, *specialize(*arguments)[1], *options.items()


def after_front_end(kernel: Any, notify: Callable[[], None]) -> None:
    """Have `kernel`'s next compilation call `notify` when its Python source has been turned into IR."""
    from triton import compiler

    def compile_and_notify(source: Any, **options: Any) -> Any:
        make_ir = source.make_ir

        def make_ir_and_notify(*arguments: Any) -> Any:
            module = make_ir(*arguments)
            notify()
            return module

        source.make_ir = make_ir_and_notify
        try:
            return compiler.compile(source, **options)
        finally:
            del source.make_ir

    kernel.compile = compile_and_notify


def launcher_lock() -> contextlib.AbstractContextManager[Any]:
    """Hold it while launchers are built or loaded. It lies in Triton's namespace, so that every package shares it.

    Triton 3.6 imports each kernel's launcher under the same name. Python gives all those that it has seen before one
    module object, so a thread could take another's function from it.
    """
    return vars(sys.modules["triton"]).setdefault("_launcher_lock", threading.Lock())


def build_launcher(kernel: Any) -> None:
    """In Triton 3.6, this leaves a compiled kernel's C module in the disk cache, for loading it to find."""
    from triton.runtime import driver

    driver.active.launcher_cls(kernel.src, kernel.metadata)


def direct_launch(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...]
) -> tuple[Callable[..., None], tuple[Any, ...]] | None:
    """The C function inside a loaded kernel's Python wrappers, and its arguments. `None` if the wrappers are needed."""
    launcher, metadata = kernel.run, kernel.metadata
    if not is_known_triton() or type(launcher).__name__ != "CudaLauncher" or _has_launch_hooks():
        return None
    if launcher.global_scratch_size or launcher.profile_scratch_size or metadata.instrumentation_mode:
        return None  # There is memory to allocate for each launch.
    launch = launcher.launch
    if inspect.isfunction(launch):  # This wrapper encodes TMA descriptors.
        if not metadata.tensordesc_meta:  # They were compiled to plain loads.
            return None
        launch = dict(zip(launch.__code__.co_freevars, launch.__closure__ or (), strict=True))["launcher"].cell_contents
        arguments = tuple(_with_tensor_maps(arguments, iter(metadata.tensordesc_meta)))
    first = (*grid, STREAM, kernel.function, launcher.launch_cooperative_grid, launcher.launch_pdl)
    no_scratch, no_hooks = (None,) * 2, (None,) * 3
    if not hasattr(launcher, "arg_annotations"):  # Triton 3.6 builds a C function for each kernel.
        return launch, (*first, *no_scratch, kernel.packed_metadata, *no_hooks, *arguments)
    types = (launcher.arg_annotations, launcher.kernel_signature)
    return launch, (*first, kernel.packed_metadata, *no_hooks, *no_scratch, *types, arguments)


def _with_tensor_maps(arguments: tuple[Any, ...], formats: Iterator[dict[str, Any]]) -> Iterator[Any]:
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    for x in arguments:
        if hasattr(x, "block_shape"):
            form, zero_padding = next(formats), 0
            element = (form["swizzle"], form["elem_size"], TMA_DTYPE_DEVICE_TO_HOST[form["elem_type"]])
            yield TensorMap(x.base, (*element, *map(tuple, (form["block_size"], x.shape, x.strides)), zero_padding))
            yield from (*x.shape, *x.strides)
        else:
            yield x


@functools.lru_cache(4096)
def encode_tensor_map(address: int, layout: tuple[Any, ...]) -> object:
    """A call's launches share descriptors, and a loop gets the same addresses again from PyTorch's allocator."""
    torch._C._cuda_setDevice(current_gpu())  # A new thread has a current device, but no context until it does this.
    return _tensor_map_encoder()(address, *layout)


@functools.cache
def _tensor_map_encoder() -> Callable[..., object]:
    from triton.runtime import driver

    return getattr(driver.active.utils, "fill_tma_descriptor_tiled", None) or driver.active.utils.fill_tma_descriptor
