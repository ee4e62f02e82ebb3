"""Corrections that make Triton's CPU interpreter compute what a GPU computes.

The interpreter stores bfloat16 and FP8 values as unsigned integers, and would add and multiply their bit patterns.
Here they are decoded to float32 around every operation, and rounded back to nearest even.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_BIT_PATTERN_TYPES = {
    tl.bfloat16: (torch.bfloat16, torch.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
}


def _is_bit_pattern(value: Any) -> bool:
    return isinstance(value, interpreter.TensorHandle) and value.dtype.scalar in _BIT_PATTERN_TYPES


def _decoded(value: Any) -> Any:
    if not _is_bit_pattern(value):
        return value
    real_type, _ = _BIT_PATTERN_TYPES[value.dtype.scalar]
    return interpreter.TensorHandle(torch.from_numpy(np.array(value.data)).view(real_type).float().numpy(), tl.float32)


def _encoded(data: Any, dtype: tl.dtype) -> interpreter.TensorHandle:
    real_type, bits_type = _BIT_PATTERN_TYPES[dtype]
    values = torch.from_numpy(np.array(data, dtype=np.float32))
    if dtype.is_fp8():  # The GPU's conversion saturates.
        values = values.clamp(torch.finfo(real_type).min, torch.finfo(real_type).max)
    return interpreter.TensorHandle(values.to(real_type).view(bits_type).numpy(), dtype)


def _in_float32(operation: Callable[..., Any], *, rounds: bool) -> Callable[..., Any]:
    def corrected(builder: Any, first: Any, *others: Any) -> Any:
        result = operation(builder, _decoded(first), *map(_decoded, others))
        if rounds and _is_bit_pattern(first) and result.data.dtype != np.bool_:
            return _encoded(result.data, first.dtype.scalar)
        return result

    return corrected


def _correct_arithmetic(builder: Any) -> None:
    for name in ("binary_op", "unary_op", "create_fma"):
        setattr(builder, name, _in_float32(getattr(builder, name), rounds=True))
    builder.create_dot = _in_float32(builder.create_dot, rounds=False)
    builder.get_bf16 = lambda _, value: _encoded([value], tl.bfloat16)


def _round_fma_once(builder: Any) -> None:
    """Before Triton 3.9 the interpreter rounds the product too, which hides the faults that fusing it can cause."""

    def fma(_builder: Any, x: Any, y: Any, z: Any) -> Any:
        return interpreter.TensorHandle(
            (x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar
        )

    builder.create_fma = fma


def _sum_products_in_any_order(builder: Any) -> None:
    """Some processors' float32 matmul rounds equal rows to different sums, depending on where they lie. No GPU does."""
    stock = builder.create_dot

    def dot(self: Any, left: Any, right: Any, total: Any, *options: Any) -> Any:
        if total.data.dtype != np.float32:
            return stock(self, left, right, total, *options)
        products = np.matmul(left.data.astype(np.float64), right.data.astype(np.float64))
        return interpreter.TensorHandle(products.astype(np.float32) + total.data, total.dtype.scalar)

    builder.create_dot = dot


def _pass_over_nan_in_minima(builder: Any) -> None:
    builder.create_minnumf = lambda self, left, right: self.binary_op(left, right, np.fmin)


def _keep_comparisons_boolean(builder: Any) -> None:
    """A comparison keeps its operands' type, so broadcasting a scalar one gives integers: no mask to Triton 3.9."""
    stock = builder.binary_op

    def binary_op(*arguments: Any) -> Any:
        result = stock(*arguments)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    builder.binary_op = binary_op


def _correct_casts(builder: Any) -> None:
    stock_cast = builder.cast_impl

    def cast(self: Any, value: Any, dtype: tl.dtype) -> Any:
        if dtype.scalar in _BIT_PATTERN_TYPES:
            return _encoded(_decoded(value).data, dtype.scalar)
        return stock_cast(self, _decoded(value), dtype)

    builder.cast_impl = cast
    builder.create_fp_to_fp = lambda self, value, dtype, _rounding: cast(self, value, dtype)


def _refuse_bit_pattern_sums() -> None:
    def guarded(stock: Callable[..., Any]) -> Callable[..., Any]:
        def total(self: Any, values: tl.tensor) -> Any:
            if values.dtype in _BIT_PATTERN_TYPES:
                raise TypeError(f"the interpreter cannot sum {values.dtype}; cast to float32 first")
            return stock(self, values)

        return total

    interpreter.ReduceOps.sum = guarded(interpreter.ReduceOps.sum)
    interpreter.ScanOps.cumsum = guarded(interpreter.ScanOps.cumsum)


def _allow_run_time_loop_bounds() -> None:
    """Triton 3.6 calls `int()` on a one-element array, which NumPy 2.4 refuses."""
    stock_patch = interpreter._patch_lang_tensor

    def patch(tensor_class: type, scope: Any) -> None:
        stock_patch(tensor_class, scope)
        scope.set_attr(tensor_class, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


def _allow_constants_on_the_left() -> None:
    """Python makes `CONSTANT + tensor` a constexpr that holds a tensor, which Triton 3.7 and later refuse."""
    semantic = interpreter.interpreter_semantic
    stock = semantic.to_tensor

    def to_tensor(value: Any, check_type: bool = True) -> Any:
        wraps_tensor = isinstance(value, tl.constexpr) and isinstance(value.value, tl.tensor)
        return stock(value.value if wraps_tensor else value, check_type)

    semantic.to_tensor = to_tensor


def _prepare_each_module_once() -> None:
    """The interpreter patches the whole language again at every call of a jitted helper, which is slow."""
    prepared: set[str] = set()
    stock_launch = interpreter.GridExecutor.__call__

    def launch(self: Any, *arguments: Any, **options: Any) -> None:
        prepared.clear()
        stock_launch(self, *arguments, **options)

    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        function = self.rewrite()
        if self.fn.__module__ not in prepared:
            prepared.add(self.fn.__module__)
            interpreter._patch_lang(self.fn)
        return function(*arguments, **options)

    interpreter.GridExecutor.__call__ = launch
    interpreter.InterpretedFunction.__call__ = call


def _skip_overflow_checks() -> None:
    """The interpreter repeats all integer arithmetic in 64 bits, for an assertion that only debug mode makes."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


@functools.cache
def install() -> None:
    """Apply the corrections. Call it before the first launch; further calls do nothing."""
    _round_fma_once(interpreter.InterpreterBuilder)
    _sum_products_in_any_order(interpreter.InterpreterBuilder)
    _correct_arithmetic(interpreter.InterpreterBuilder)
    _pass_over_nan_in_minima(interpreter.InterpreterBuilder)
    _keep_comparisons_boolean(interpreter.InterpreterBuilder)
    _correct_casts(interpreter.InterpreterBuilder)
    _refuse_bit_pattern_sums()
    _allow_run_time_loop_bounds()
    _allow_constants_on_the_left()
    _prepare_each_module_once()
    _skip_overflow_checks()
    interpreter.computes_like_a_gpu = True  # Without this mark, the packages refuse what the interpreter gets wrong.
    np.seterr(all="ignore")  # Masked-out lanes overflow and divide by zero, as they do on a GPU.
