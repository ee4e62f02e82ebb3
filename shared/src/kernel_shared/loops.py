"""Finds values that a loop should carry, and that the compiler has dropped.

If a value that a `for` loop carries is used only for the bounds of an inner loop, Triton 3.6 and 3.7 take it for
dead, and keep its first value. So a kernel is lowered again with a further use of every bound, and its loops must then
carry no more.
"""

import re
import threading
from typing import Any

from triton._C.libtriton import ir
from triton.compiler.compiler import make_backend

_state = threading.local()
_create_loop = ir.builder.create_for_op


def _create_loop_and_use_its_bounds(builder: Any, start: Any, stop: Any, step: Any, carried: Any) -> Any:
    if getattr(_state, "uses_bounds", False):
        for bound in (start, stop):
            builder.create_assume(builder.create_icmpNE(bound, step))
    return _create_loop(builder, start, stop, step, carried)


ir.builder.create_for_op = _create_loop_and_use_its_bounds


def count_dropped_values(source: Any, metadata: dict[str, Any], ttgir: str) -> int:
    """For a kernel that was compiled from `source` to `ttgir`."""
    indents = set(re.findall(r"^( *)(?:%\S+ = )?scf\.for ", ttgir, re.MULTILINE))
    if len(indents) < 2:
        return 0
    warps = int(re.findall(r'"ttg.num-warps" = (\d+)', ttgir)[0])  # The metadata counts every partition's.
    return _count_carried(_lower_with_used_bounds(source, metadata | {"num_warps": warps})) - _count_carried(ttgir)


def _count_carried(ttgir: str) -> int:
    return sum(values.count(" = ") for values in re.findall(r"scf\.for .*? iter_args\((.*?)\) ->", ttgir))


def _lower_with_used_bounds(source: Any, metadata: dict[str, Any]) -> str:
    backend, context = make_backend(metadata["target"]), ir.context()
    options = backend.parse_options(metadata)
    ir.load_dialects(context)
    backend.load_dialects(context)
    _state.uses_bounds = True
    try:
        functions = backend.get_codegen_implementation(options)
        module = type(source).make_ir(source, metadata["target"], options, functions, backend.get_module_map(), context)
    finally:
        _state.uses_bounds = False
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    for name in ("ttir", "ttgir"):
        module = stages[name](module, {}) if name in stages else module
    return str(module)
