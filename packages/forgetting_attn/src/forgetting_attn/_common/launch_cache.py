# A copy of shared/src/kernel_shared/copied/launch_cache.py. Edit that file and run `nox -s sync`.
"""Remembers prepared calls, so that an eager call costs the host little more than its launches.

A call is its tensors and one record of options. The key holds all of both but the data, so the checks and the launcher,
which are given the same two things, can read nothing that the key leaves out. A public function has this shape:

    key, call = find_call(function, tensors, options)
    if call is None:
        ...  # Check the arguments, and hand over to the reference if it is wanted.
        call = OPERATOR.prepare(key, tensors, options)
    return call(*tensors)
"""

import pkgutil
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from .device import device_info, on_device
from .dispatch import PLAIN_TENSORS, is_traced, uses_triton
from .internals import settings
from .overlap import Placement
from .prepared_call import PreparedCall
from .recorder import ALIGNMENT, Recorder

Tensors: TypeAlias = Sequence[Any]
"""Tensors, and `None` for each that is absent. The first is always there."""
Call: TypeAlias = Callable[..., tuple[Any, ...]]
"""Takes the tensors, and returns the outputs."""

_MOST_CALLS = 1024
_MISS = (None, None)

CALLS: dict[Hashable, tuple[Call, Placement | None]] = {}
"""Clear this after changing a tile table."""


def find_call(owner: Hashable, tensors: Tensors, options: tuple[Any, ...]) -> tuple[Hashable | None, Call | None]:
    """The key, and the call if it is known. A call that must go through its operator has neither.

    `owner` keeps the functions apart, since each has checks of its own. The arguments may be anything at all.
    """
    if is_traced():
        return _MISS
    for x in tensors:
        if x is not None and (type(x) not in PLAIN_TENSORS or x.is_neg()):
            return _MISS
    return look_up(owner, tensors, options)


def look_up(owner: Hashable, tensors: Tensors, options: tuple[Any, ...]) -> tuple[Hashable | None, Call | None]:
    """`find_call` for an operator's own kernel, which the dispatcher has already given plain tensors."""
    try:
        layouts = [
            x if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % ALIGNMENT, x.requires_grad)
            for x in tensors
        ]
        # True equals 1, but only one of them may pass a check.
        key = (owner, settings(), options, *map(type, options), *layouts)
        call, placement = CALLS.get(key, _MISS)
    except (RuntimeError, TypeError):
        # A tensor has no memory, or an option no hash. Asking first would slow each call.
        return _MISS
    return key, call if placement is None or placement.holds_for(tensors) else None


def prepare_call(
    key: Hashable | None,
    launcher: str,
    tensors: Tensors,
    outputs: Sequence[Tensor | None],
    options: tuple[Any, ...],
    with_autograd: Callable[[Call], Call] | None = None,
) -> Call:
    """Record a launcher, compile its kernels, and remember the result under `key`.

    `launcher` is "module:function", so that Triton is imported only now. It takes a `Recorder`, stand-ins for the
    tensors and for the outputs, and the options. Each call gets new outputs that are laid out as `outputs` are.
    `with_autograd` wraps the call, whose results then end with the workspace that the launcher returned, if any.
    """
    device = tensors[0].device
    # An exported graph comes here unchecked, and a launch cannot tell where an address lies.
    uses_triton("triton", device)
    for x in tensors:
        if x is not None and x.device != device:
            raise ValueError(f"every tensor must be on {device} like the first, got one on {x.device}")
    recorder = Recorder(device_info(device), for_autograd=with_autograd is not None)
    workspace = pkgutil.resolve_name(launcher)(recorder, *map(recorder.stand_in, (*tensors, *outputs)), options)
    results = list(range(len(tensors), len(tensors) + len(outputs)))
    if with_autograd is not None and workspace is not None:
        results.append(recorder.locate(workspace)[0])
    with on_device(device):
        call: Call = PreparedCall(recorder, len(tensors), results, device)
    if with_autograd is not None:
        call = with_autograd(call)
    return remember(key, call, Placement(tensors, recorder.written) if recorder.written else None)


def remember(key: Hashable | None, call: Call, placement: Placement | None = None) -> Call:
    """`call` must hold no tensor, and suit all tensors that have the key's layouts and fit `placement`."""
    if key is not None:
        if len(CALLS) >= _MOST_CALLS:
            CALLS.clear()
        CALLS[key] = call, placement
    return call
