# A copy of shared/src/kernel_shared/copied/internals.py. Edit that file and run `nox -s sync`.
"""The private names of torch and Triton that calls rely on. Look here first when a new release breaks something.

Triton is imported at the first launch. With a release that is not listed here, launches take its public route.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeAlias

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

Binder: TypeAlias = Callable[[tuple[int, ...], int, tuple[Any, ...]], tuple[Callable[..., None], tuple[Any, ...]]]
"""Takes a grid, a stream and a kernel's arguments. Returns a C function, and the arguments that make it launch."""

_KNOWN_TRITONS = ("3.6", "3.7", "3.8", "3.9")


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def in_tracer_or_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def in_functionalize() -> bool:
    """Whether `torch.func.functionalize` is active. The compiler's own functionalisation does not count."""
    transforms = None if torch.compiler.is_compiling() else get_interpreter_stack()
    return any(transform.key() == TransformType.Functionalize for transform in transforms or ())


def settings() -> tuple[bool, bool, str]:
    """The switches of torch that a launcher may read. Their public getters take several times as long."""
    return (
        torch.is_grad_enabled(),
        torch._C._get_deterministic_algorithms(),
        torch._C._get_fp32_precision_getter("cuda", "matmul"),
    )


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
    with _outer_derivatives(), torch._C._AutoDispatchBelowAutograd():
        return op._opoverload.redispatch(keyset & torch._C._after_autograd_keyset, *arguments)


@contextlib.contextmanager
def _outer_derivatives() -> Iterator[None]:
    """A function's forward pass turns both kinds of derivative off, but the transforms further out need them."""
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        yield


def stream_getter(gpu: int) -> Callable[[], int | None]:
    """Gives the handle of the GPU's current stream, or `None` while a profiler wants to hear of each launch."""
    from triton import knobs

    runtime, current_stream = knobs.runtime, torch._C._cuda_getCurrentRawStream

    def stream() -> int | None:
        # Each knob holds a chain of hooks, one hook, or `None`.
        before, after = runtime.launch_enter_hook, runtime.launch_exit_hook
        return None if getattr(before, "calls", before) or getattr(after, "calls", after) else current_stream(gpu)

    return stream


def current_gpu() -> int:
    return torch._C._cuda_getDevice()


@functools.cache
def is_known_triton() -> bool:
    import triton

    return ".".join(triton.__version__.split(".")[:2]) in _KNOWN_TRITONS


def variant_of(kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Hashable | None:
    """All that Triton would compile a kernel for on the current GPU, found in a third of the time of its own look-up."""
    if not is_known_triton():
        return None
    from triton.runtime import driver

    specialize = kernel.device_caches[driver.active.get_current_device()][-1]  # One for each kernel and GPU.
    return specialize, *specialize(*arguments)[1], *options.items()


@functools.cache
def direct_binder(kernel: Any) -> Binder | None:
    """Goes around the Python wrappers of a compiled kernel, which take longer than its launch. `None` if it cannot."""
    launcher, metadata = kernel.run, kernel.metadata
    if not is_known_triton() or type(launcher).__name__ != "CudaLauncher":
        return None
    if launcher.global_scratch_size or launcher.profile_scratch_size or metadata.instrumentation_mode:
        return None  # The wrapper has memory to allocate for each launch.
    from triton.backends.nvidia.driver import wrap_handle_tensordesc

    launch = launcher.launch
    if inspect.isfunction(launch):  # The kernel takes TMA descriptors, which this wrapper encodes.
        launch = inspect.getclosurevars(launch).nonlocals["launcher"]
    descriptors = getattr(metadata, "tensordesc_meta", None)
    encoded = wrap_handle_tensordesc(lambda *arguments: arguments, dict(kernel.src.signature), descriptors)
    function = (kernel.function, launcher.launch_cooperative_grid, launcher.launch_pdl)
    no_scratch, no_hooks = (None,) * 2, (None,) * 3

    def bind(grid: tuple[int, ...], stream: int, arguments: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
        rest: tuple[Any, ...]
        if hasattr(launcher, "arg_annotations"):  # From Triton 3.7, one C function launches every kernel.
            types = (launcher.arg_annotations, launcher.kernel_signature)
            rest = (kernel.packed_metadata, *no_hooks, *no_scratch, *types, arguments)
        else:
            rest = (*no_scratch, kernel.packed_metadata, *no_hooks, *arguments)
        return launch, encoded(*grid, stream, *function, *rest)

    return bind
