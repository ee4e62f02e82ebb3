# A copy of shared/src/kernel_shared/copied/sharding.py. Edit that file and run `nox -s sync`.
"""Runs a function on the local shards of DTensors, without communication.

A DTensor never matches a prepared call, so a public function asks `is_sharded` only after `find_call` has missed, and
a repeated call pays nothing. PyTorch's DTensor module is imported only once a DTensor has come.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .arguments import check_tensor
from .dispatch import needs_grad

_WHOLE = "_"


class Axes(NamedTuple):
    """Names each tensor's axes, as in "batch _ heads _". A named axis may be sharded, and `_` may not.

    A tensor with fewer axes than names has the last ones, as in broadcasting.
    """

    function: str
    """The public name that refusals give."""
    inputs: Mapping[str, str]
    """By argument, which is a tensor, a sequence of them or `None`. The first sets the size of every named axis. In the
    others an axis may be shorter by a whole factor: it broadcasts, or holds grouped heads."""
    results: Sequence[str] = ()
    """A result that lacks a sharded axis is a sum over it, and so is `Partial`."""
    written: Sequence[str] = ()
    """The inputs that the function writes to."""


def is_sharded(*tensors: object) -> bool:
    """Whether any is a DTensor, even a replicated one."""
    return any([hasattr(x, "device_mesh") for x in tensors])  # noqa: C419


def leading_axes(count: int) -> str:
    """Names for a tensor's first axes, for a function that takes any number of them."""
    return " ".join([f"axis{index}" for index in range(count)])


def on_shards(function: Callable[..., Any], axes: Axes, /, **arguments: Any) -> Any:
    """Call `function` with this rank's part of each input, and return its results as DTensors.

    A plain tensor counts as replicated. Check the whole shapes first, since `function` sees only the shards'.
    """
    by_argument = {name: _inputs_of(name, arguments[name], names) for name, names in axes.inputs.items()}
    inputs = [each for group in by_argument.values() for each in group]
    if not is_sharded(*[each.tensor for each in inputs]):
        return function(**arguments)
    split = _Split(axes.function, inputs)
    written = [each for name in axes.written for each in by_argument[name]]
    for each in written:
        split.check_writable(each)
    # Neither autograd nor the compiler can follow a write through `to_local`.
    by_copy = torch.compiler.is_compiling() or needs_grad(*[each.tensor for each in inputs])

    local = dict(arguments)
    for name, group in by_argument.items():
        parts = [split.local_part(each) for each in group]
        if by_copy and any([arguments[name] is each.tensor for each in written]):  # noqa: C419
            parts = [parts[0].clone()]
        if parts:
            local[name] = parts[0] if isinstance(arguments[name], Tensor) else parts
    returned = function(**local)
    for each in written:
        if by_copy:
            each.tensor.copy_(split.as_dtensor(local[each.name], each.axes))
        else:
            torch.autograd.graph.increment_version(each.tensor)

    def restore(result: Tensor | None, names: str) -> Tensor | None:
        for each in written:
            if result is local[each.name]:
                return each.tensor
        return None if result is None else split.as_dtensor(result, names.split())

    if isinstance(returned, tuple):
        return tuple([restore(result, names) for result, names in zip(returned, axes.results, strict=False)])
    return None if returned is None else restore(returned, axes.results[0])


class _Input(NamedTuple):
    name: str
    tensor: Any
    axes: list[str]

    def mesh_dims(self, axis: int) -> list[int]:
        """The dimensions of the mesh that shard this axis."""
        placements = self.tensor.placements if is_sharded(self.tensor) else ()
        return [dim for dim, placement in enumerate(placements) if placement.is_shard(axis)]


def _inputs_of(name: str, value: Any, names: str) -> list[_Input]:
    if value is None:
        return []
    if isinstance(value, Sequence):
        return [each for index, x in enumerate(value) for each in _inputs_of(f"{name}[{index}]", x, names)]
    check_tensor(name, value)
    axes = [_WHOLE] * value.ndim + names.split()
    return [_Input(name, value, axes[len(axes) - value.ndim :])]


class _Split:
    """How a call's work is divided among the ranks. Every rank of the mesh refuses the same calls."""

    def __init__(self, function: str, inputs: list[_Input]) -> None:
        sharded = [each for each in inputs if is_sharded(each.tensor)]
        self.function, self.mesh = function, sharded[0].tensor.device_mesh
        self.sizes = {
            axis: size for axis, size in zip(inputs[0].axes, inputs[0].tensor.shape, strict=True) if axis != _WHOLE
        }
        self.axis_of: dict[int, str] = {}  # By dimension of the mesh. All ranks along the others do the same work.
        for each in sharded:
            if each.tensor.device_mesh != self.mesh:
                raise ValueError(
                    f"{each.name} must be on {self.mesh} like {sharded[0].name}, got {each.tensor.device_mesh}"
                )
            for dim, placement in enumerate(each.tensor.placements):
                if not placement.is_replicate():
                    self._add(each, dim, placement)
        self.coordinate = self.mesh.get_coordinate()
        if self.coordinate is None:
            raise ValueError(f"this rank is not in the mesh of {sharded[0].name}, {self.mesh}")
        if (dims := self._mesh_dims("heads")) and self.sizes["heads"]:
            start, stop = self._stretch(self.sizes["heads"], dims, {dim: self.mesh.size(dim) - 1 for dim in dims})
            if start == stop:
                raise ValueError(f"sharding the {self.sizes['heads']} heads of {inputs[0].name} leaves a rank none")

    def _add(self, each: _Input, dim: int, placement: Any) -> None:
        from torch.distributed.tensor import Shard

        axis = each.axes[placement.dim] if isinstance(placement, Shard) else _WHOLE
        if axis not in self.sizes:
            allowed = [f"Shard({index}) for {name}" for index, name in enumerate(each.axes) if name in self.sizes]
            raise ValueError(
                f"{each.name} is placed as {placement!r}, but {self.function} does not communicate; "
                f"redistribute it to {' or '.join([*allowed, 'Replicate()'])}"
            )
        if self.axis_of.setdefault(dim, axis) != axis:
            raise ValueError(
                f"{each.name} is sharded over {axis} where an earlier argument is sharded over {self.axis_of[dim]}, "
                f"but {self.function} does not communicate; redistribute one of them"
            )

    def _mesh_dims(self, axis: str) -> list[int]:
        return [dim for dim in range(self.mesh.ndim) if self.axis_of.get(dim) == axis]

    def _stretch(self, size: int, dims: list[int], coordinate: Any) -> tuple[int, int]:
        """Where a rank's shard of an axis starts and stops. `Shard` divides as `torch.chunk` does."""
        start, stop = 0, size
        for dim in dims:
            chunk = -((start - stop) // self.mesh.size(dim))
            start, stop = min(start + coordinate[dim] * chunk, stop), min(start + (coordinate[dim] + 1) * chunk, stop)
        return start, stop

    def _needed(self, each: _Input, index: int, coordinate: Any) -> tuple[int, int]:
        """The offset and length, within a rank's shard of an input's axis, of what that rank's work reads."""
        axis, size = each.axes[index], each.tensor.shape[index]
        full = self.sizes[axis]
        start, stop = self._stretch(full, self._mesh_dims(axis), coordinate)
        first, last = self._stretch(size, each.mesh_dims(index), coordinate)
        fits = size == full or (size > 0 and full % size == 0)
        if size == 1 and full != 1:
            start, stop = 0, 1
        elif fits and size != full:
            group = full // size
            fits = start % group == stop % group == 0 or start // group == (stop - 1) // group
            start, stop = start // group, -(-stop // group)
        if not fits or start < first or last < stop:
            raise ValueError(
                f"the {size} {axis} of {each.name} do not line up with the shards of the call's {full}, "
                f"and {self.function} does not communicate; "
                f"each rank must hold what its own {axis} read, and whole groups or a part of one"
            )
        return start - first, stop - start

    def local_part(self, each: _Input) -> Tensor:
        from torch.distributed.tensor import Partial

        x = each.tensor
        if is_sharded(x):
            placed = enumerate(x.placements)
            x = x.to_local(
                grad_placements=[Partial() if dim in self.axis_of and p.is_replicate() else p for dim, p in placed]
            )
        elif self.axis_of and x.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{each.name} requires a gradient, of which each rank computes only a part; "
                "make it a replicated DTensor, whose gradient is then Partial"
            )
        for index, axis in enumerate(each.axes):
            if dims := self._mesh_dims(axis):
                if each.tensor.shape[index] != self.sizes[axis] or each.mesh_dims(index) not in ([], dims):
                    for ranks in product(*[range(self.mesh.size(dim)) for dim in dims]):
                        self._needed(each, index, dict(zip(dims, ranks, strict=True)))
                offset, length = self._needed(each, index, self.coordinate)
                if length != x.shape[index]:
                    x = x.narrow(index, offset, length)
        return x

    def _placements(self, axes: list[str]) -> tuple[Any, ...]:
        from torch.distributed.tensor import Partial, Replicate, Shard

        split = [self.axis_of.get(dim) for dim in range(self.mesh.ndim)]
        return tuple([Replicate() if x is None else Shard(axes.index(x)) if x in axes else Partial() for x in split])

    def check_writable(self, each: _Input) -> None:
        wanted = self._placements(each.axes)
        if not is_sharded(each.tensor) or each.tensor.placements != wanted:
            raise ValueError(f"{each.name} is written to, so it must be a DTensor placed as {wanted}")

    def as_dtensor(self, local: Tensor, axes: list[str]) -> Tensor:
        from torch.distributed.tensor import DTensor

        shape = [self.sizes[x] if self._mesh_dims(x) else size for x, size in zip(axes, local.shape, strict=True)]
        # Shards may be uneven, so only we know the whole shape. Its axes lie in memory in the shard's order.
        whole = torch.empty_permuted(shape, local.dim_order(), device="meta")
        return DTensor.from_local(local, self.mesh, self._placements(axes), shape=whole.shape, stride=whole.stride())
