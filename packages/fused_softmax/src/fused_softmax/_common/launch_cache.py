# A copy of shared/src/kernel_shared/copied/launch_cache.py. Edit that file and run `nox -s sync`.
"""Cuts the host time of small eager calls.

A call whose tensors have the same layouts as an earlier call's passes the same checks and needs the same compiled
kernel. So the first call leaves a *shortcut*, which only allocates and launches.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from .device import on_device
from .dispatch import PLAIN_TENSORS, is_traced, needs_grad

_MOST_SHORTCUTS = 1024

SHORTCUTS: dict[Hashable, Callable[..., Any]] = {}
"""Clear this after changing a tile table."""


def shortcut_key(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Hashable | None:
    """All that a call's checks and launch depend on, or `None` unless it is a plain eager call without gradients."""
    if is_traced() or torch._C._is_any_autocast_enabled():
        return None
    key: list[Any] = []
    for x in tensors:
        if x is None:
            key.append(None)
        elif type(x) in PLAIN_TENSORS and x.layout is torch.strided and not x.is_neg():
            try:
                key.append((x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16))
            except RuntimeError:  # It has no memory of its own. Asking first would slow every call.
                return None
        else:
            return None
    for option in options:
        if option is not None and type(option) not in (bool, int, float, str):
            return None
        key.append((type(option), option))  # True equals 1, but only one of them may pass a check.
    return None if needs_grad(*tensors) else tuple(key)


def remember(key: Hashable, shortcut: Callable[..., Any]) -> None:
    if len(SHORTCUTS) >= _MOST_SHORTCUTS:
        SHORTCUTS.clear()
    SHORTCUTS[key] = shortcut


class Launch:
    """A kernel with its grid and options. After the first call it goes around Triton's dispatch.

    Every call must pass all of the kernel's parameters by position, with the same constants, dtypes and alignments.
    The stream is the device's current one at each call.
    """

    def __init__(self, kernel: Any, programs: int, device: torch.device, **options: Any) -> None:
        from triton import knobs

        self._kernel, self._grid, self._device, self._options = kernel, (programs, 1, 1), device, options
        self._gpu = device.index if device.type == "cuda" else None
        self._knobs = knobs.runtime
        self._compiled: Any = None

    def __call__(self, *arguments: Any) -> None:
        compiled, gpu = self._compiled, self._gpu
        if compiled is None:  # It stays so under the interpreter, which returns nothing.
            with on_device(self._device):
                self._compiled = self._kernel[self._grid](*arguments, **self._options)
        elif gpu is None or gpu != torch._C._cuda_getDevice() or self._has_hooks():
            with on_device(self._device):
                compiled[self._grid](*arguments)
        else:
            # Triton's own wrapper spends microseconds on finding the device and on hooks, even if there are none.
            stream = torch._C._cuda_getCurrentRawStream(gpu)
            compiled.run(*self._grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments)

    def _has_hooks(self) -> bool:
        """Whether a profiler wants to hear of launches. Each knob holds a chain of hooks, one hook, or `None`."""
        before, after = self._knobs.launch_enter_hook, self._knobs.launch_exit_hook
        return bool(getattr(before, "calls", before) or getattr(after, "calls", after))
