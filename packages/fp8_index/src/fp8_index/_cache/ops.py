"""Connects the quantisers to `torch.compile`. An eager call goes around the operators, which cost the host far more."""

import torch
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.autograd.graph import increment_version

from .._common.dispatch import OP_NAMESPACE, is_traced
from .._common.interpreter import check_interpreter
from .._common.transforms import register_in_place
from . import packed


def quantize(x: Tensor, ue8m0: bool) -> tuple[Tensor, Tensor]:
    return _quantize_op(x, ue8m0) if is_traced(x) else _quantize(x, ue8m0)


def write_cache(k: Tensor, k_cache: Tensor, k_s_cache: Tensor | None, slot_mapping: Tensor, ue8m0: bool) -> None:
    if not is_traced(k, k_cache, k_s_cache, slot_mapping):
        return _write_cache(k, k_cache, k_s_cache, slot_mapping, ue8m0)
    if _in_functionalize():
        raise NotImplementedError(
            "the kernels of write_cache do not support torch.func.functionalize; pass backend='reference'"
        )
    return _write_cache_op(k, k_cache, k_s_cache, slot_mapping, ue8m0)


def _in_functionalize() -> bool:
    """Unlike the compiler, this transform cannot rewrite a custom operator that writes to an argument."""
    transforms = None if torch.compiler.is_compiling() else get_interpreter_stack()
    return any(transform.key() == TransformType.Functionalize for transform in transforms or ())


def _quantize(x: Tensor, ue8m0: bool) -> tuple[Tensor, Tensor]:
    from . import launch

    check_interpreter("quantize", torch.float8_e4m3fn)
    values, scales = _empty_outputs(x)
    launch.quantize(x, ue8m0, values, scales)
    return values, scales


def _write_cache(k: Tensor, k_cache: Tensor, k_s_cache: Tensor | None, slot_mapping: Tensor, ue8m0: bool) -> None:
    from . import launch

    check_interpreter("write_cache", torch.float8_e4m3fn)
    launch.write_cache(k, *packed.keys_and_scales(k_cache, k_s_cache), slot_mapping, ue8m0)
    increment_version([k_cache] if k_s_cache is None else [k_cache, k_s_cache])


def _write_cache_that_needs_gradient(*arguments: object) -> None:
    """A cache that is a parameter is written as in an eager call. `torch.func` is sure to ask for the gradient."""
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError("the kernels of write_cache have no gradient; pass backend='reference'")
    with torch.no_grad():
        _write_cache_op(*arguments)


def _empty_outputs(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(x.shape[:-1], dtype=torch.float32)


_quantize_op = torch.library.custom_op(f"{OP_NAMESPACE}::quantize", _quantize, mutates_args=())
_quantize_op.register_fake(_empty_outputs)
_write_cache_op = torch.library.custom_op(
    f"{OP_NAMESPACE}::write_cache", _write_cache, mutates_args=("k_cache", "k_s_cache")
)
register_in_place(_write_cache_op, "write_cache", _write_cache_that_needs_gradient)
