"""The rotation's operators, and the calls that fit neither: those without keys, or with the caller's outputs."""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.dispatch import Backend, is_traced, needs_grad
from .._common.launch_cache import Call, Tensors, find_call, prepare_call
from .._common.operators import Backward, InPlace, Operator
from .._common.overlap import is_same_view, may_overlap
from . import checks
from .layout import swap_heads

NAME = "the rotary embedding"
"""Several public functions share the rotation, so a refusal names none of them."""


class Options(NamedTuple):
    """`Form` explains `interleaved`, `per_pair` and `round_once`."""

    interleaved: bool
    per_pair: bool
    backend: Backend = None
    in_place: bool = False
    """Each output is its own input, so the features that do not rotate need no copying."""
    head_axis: int = -2
    """Where q and k have their heads. If it is the axis before, the tokens are at -2."""
    round_once: bool = False
    adjoint: bool = False
    """With an entry for each pair, this is also the rotation the other way."""
    offset: int = 0
    """The first feature that rotates."""


class CacheOptions(NamedTuple):
    """Those of `rotary_embedding`. Its operator takes the last three, and `interleaved` is `not is_neox`."""

    head_size: int | None = None
    """`None` if q and k have an axis for the heads, and the cache and the positions one for the batch."""
    is_neox: bool = True
    backend: Backend = None
    interleaved: bool = False
    offset: int = 0
    inverse: bool = False

    def rotation(self, in_place: bool) -> Options:
        return Options(self.interleaved, per_pair=True, in_place=in_place, adjoint=self.inverse, offset=self.offset)


def rotate(tensors: Tensors, options: Options) -> tuple[Any, ...]:
    """Takes (q, k, cos, sin, positions) that need no checks."""
    key, call = find_call(rotate, tensors, options)
    return (call or prepare(key, tensors, options))(*tensors)


def prepare(key: Hashable | None, tensors: Tensors, options: Options) -> Call:
    return partial(_through_operator, options) if is_traced(*tensors) else FORWARD.prepare(key, tensors, options)


def prepare_into(key: Hashable | None, tensors: Tensors, options: Options) -> Call:
    """Takes (q, k, cos, sin, q_embed, k_embed). The call's result counts only where the caller gave no output."""
    q, k, cos, sin, q_embed, k_embed = tensors
    if is_traced(*tensors) or needs_grad(*tensors) or not _can_write_directly(q_embed, k_embed, q, k, cos, sin):
        return lambda *_: _rotate_and_copy((q, k, cos, sin, None), q_embed, k_embed, options._replace(in_place=False))
    pairs = ((q, q_embed), (k, k_embed))
    in_place = all(x is None or x.numel() == 0 or (out is not None and is_same_view(x, out)) for x, out in pairs)
    outputs = [torch.empty_like(x) if x is not None and out is None else None for x, out in pairs]
    # Addresses would not show that a later call gives one empty tensor for both outputs, which is refused.
    key = key if q.numel() else None
    return prepare_call(
        key, f"{__package__}.launch:forward_into", tensors, outputs, options._replace(in_place=in_place)
    )


def prepare_in_place(key: Hashable | None, tensors: Tensors, heads: Tensors, options: CacheOptions) -> Call:
    """Takes (query, key, cache, positions), and the first two again as `[..., T, heads, D]`."""
    (q, k), cache, positions = heads, tensors[2][None], tensors[3]
    positions = positions[None] if positions.ndim == 1 else positions
    if is_traced(*tensors) and not needs_grad(q, k):
        return lambda *_: IN_PLACE((q, k, cache, positions), options)
    if needs_grad(q, k) or not _can_write_in_place(q, k, cache, positions):
        return lambda *_: _in_place_by_copying(q, k, cache, positions, options)
    return IN_PLACE.prepare(key if q.numel() else None, tensors, options)


def _can_write_directly(*tensors: Tensor | None) -> bool:
    """Programs run in any order, so an output may share memory only with the very elements that it replaces.

    Takes (q_out, k_out, q, k, *tables).
    """
    present = [(index, x) for index, x in enumerate(tensors) if x is not None]
    return not any(
        may_overlap(output, other) and not (j == i + 2 and is_same_view(output, other))
        for i, output in present
        for j, other in present
        if i < 2 and j > i
    )


def _can_write_in_place(q: Tensor, k: Tensor | None, cache: Tensor, positions: Tensor) -> bool:
    return _can_write_directly(q, k, q, k, cache, positions)


def _rotate_and_copy(tensors: Tensors, q_out: Tensor | None, k_out: Tensor | None, options: Options) -> tuple[Any, ...]:
    q, k = rotate(tensors, options)
    return q if q_out is None else q_out.copy_(q), k if k_out is None else k_out.copy_(k)


def _in_place_by_copying(q: Tensor, k: Tensor | None, cache: Tensor, positions: Tensor, options: CacheOptions) -> Any:
    _rotate_and_copy((q, k, cache, cache, positions), q, k, options.rotation(in_place=False))


def _through_operator(options: Options, q: Tensor, k: Tensor | None, *tables: Tensor | None) -> tuple[Any, ...]:
    """The operator needs keys, and its heads after its tokens."""
    if options.head_axis != -2:
        q, k = swap_heads(options.head_axis, q, k)
        return swap_heads(options.head_axis, *_through_operator(options._replace(head_axis=-2), q, k, *tables))
    q_out, k_out = FORWARD((q, q[..., :0, :] if k is None else k, *tables), options)
    return q_out, None if k is None else k_out


def _outputs(q: Tensor, k: Tensor | None, *_: object) -> tuple[Any, ...]:
    return torch.empty_like(q), None if k is None else torch.empty_like(k)


def _save(ctx: Any, tensors: Tensors, outputs: Tensors) -> None:
    for_q, for_k, for_cos, for_sin = ctx.needs_input_grad[:4]
    if not (for_cos or for_sin or (for_q and (for_k or outputs[1] is None))):
        ctx.mark_non_differentiable(outputs[1] if for_q else outputs[0])
    ctx.save_for_backward(*tensors[2:])


def _differentiate(ctx: Any, grad_q: Tensor, grad_k: Tensor | None) -> tuple[Any, ...]:
    checks.check_constant_tables(any(ctx.needs_input_grad[2:4]))
    return rotate((grad_q, grad_k, *ctx.saved_tensors), ctx.options._replace(adjoint=not ctx.options.adjoint))


FORWARD = Operator(
    "rotate(Tensor q, Tensor k, Tensor cos, Tensor sin, Tensor? positions, "
    "bool interleaved, bool per_pair, bool round_once, bool adjoint, int offset=0) -> (Tensor, Tensor)",
    function=NAME,
    options=Options,
    outputs=_outputs,
    launcher=f"{__package__}.launch:forward",
    gradient=Backward(_save, _differentiate, results=2),
    not_in_schema=("in_place", "head_axis"),
)
IN_PLACE = Operator(
    "rotate_in_place(Tensor(a0!) q, Tensor(a1!)? k, Tensor cache, Tensor positions, "
    "bool interleaved, int offset=0, bool inverse=False) -> ()",
    function="rotary_embedding",
    options=CacheOptions,
    outputs=lambda *_: (),
    launcher=f"{__package__}.launch:in_place",
    # A graph that was exported without gradients holds this operator, and may be trained later.
    gradient=InPlace(_in_place_by_copying, is_safe=_can_write_in_place),
    not_in_schema=("head_size", "is_neox"),
)
