"""cuEquivariance's `triangle_attention`, and one call each to put the kernel into Boltz, Protenix and OpenFold3.

A patch replaces the function through which a model calls cuEquivariance, and makes its triangle attention choose that
function whatever the settings say. Asking the user to set them would not do: they also select cuEquivariance's triangle
multiplication, which may not be installed.
"""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._common.arguments import INDICES, check_shape, check_tensor
from .._common.sharding import Axes, on_shards
from .._pair_bias.axes import attention_axes
from .._pair_bias.inputs import has_pairs_for_each_row
from ..api import pair_bias_attention
from ._patching import Patch

__all__ = [
    "patch_boltz",
    "patch_openfold3",
    "patch_protenix",
    "triangle_attention",
    "unpatch_boltz",
    "unpatch_openfold3",
    "unpatch_protenix",
]

_RANK = 5
_LONGEST_PROTENIX_FALLBACK = 16

_boltz, _protenix, _openfold3 = Patch("Boltz"), Patch("Protenix"), Patch("OpenFold3")


def triangle_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    return_aux: bool = False,
    *,
    kv_lengths: Tensor | None = None,
) -> Tensor:
    """`cuequivariance_torch.triangle_attention`. A tensor with fewer than five axes gains leading ones.

    Args:
        q: `[B, N, H, Q, D]`, where D is at most 128.
        k: `[B, N, H, K, D]`.
        v: Like `k`.
        bias: `[B, 1, H, Q, K]`.
        mask: `[B, N, 1, 1, K]`. Zero hides, and a row whose keys are all hidden gives the mean of v.
        scale: Defaults to `D ** -0.5`.
        return_aux: Must be false.
        kv_lengths: In place of `mask`, int32 or int64 `[B, N, 1, 1, 1]`: how many leading keys each row has. A row
            with none gives zeros.

    Returns:
        `[B, N, H, Q, D]`, with five axes even if q has four.
    """
    if return_aux:
        raise NotImplementedError("return_aux is not supported: the softmax's statistics are not returned")
    q, k, v, bias, mask, kv_lengths = [_padded(x) for x in (q, k, v, bias, mask, kv_lengths)]
    if kv_lengths is None:
        return pair_bias_attention(q, k, v, bias, mask, scale=scale)
    if mask is not None:
        raise ValueError("pass either mask or kv_lengths, not both")
    check_tensor("kv_lengths", kv_lengths, INDICES, q.device)
    check_shape("kv_lengths", kv_lengths, "B, N, 1, 1, 1", (*q.shape[:-3], 1, 1, 1))
    keys = torch.arange(k.shape[-2], device=q.device)
    mask = _elementwise(lambda kv_lengths: keys < kv_lengths, q, kv_lengths=kv_lengths)
    out = pair_bias_attention(q, k, v, bias, mask, scale=scale)
    return _elementwise(lambda out, kv_lengths: out.where(kv_lengths > 0, 0), q, out=out, kv_lengths=kv_lengths)


def patch_boltz() -> None:
    """Make triangle attention use the kernel in every Boltz model, loaded already or later, whatever `use_kernels` is.

    If cuEquivariance is not installed, triangle multiplication runs in plain PyTorch. Calling it again is harmless.
    """
    layers = "boltz.model.layers"
    functions = {
        f"{layers}.triangular_attention.primitives:kernel_triangular_attn": _boltz_attention,
        **_boltz.overriding(f"{layers}.triangular_attention.attention:TriangleAttention.forward", use_kernels=True),
    }
    if not _has_cuequivariance():
        for layer in ("TriangleMultiplicationOutgoing", "TriangleMultiplicationIncoming"):
            functions |= _boltz.overriding(f"{layers}.triangular_mult:{layer}.forward", use_kernels=False)
    _boltz.apply(functions)


def unpatch_boltz() -> None:
    """Undo `patch_boltz`. It does nothing if Boltz is not patched."""
    _boltz.undo()


def patch_protenix() -> None:
    """Like `patch_boltz`, for Protenix, whatever its `triangle_attention` setting is."""
    package = "protenix.model.triangular"
    functions = {
        f"{package}.layers:cuequivariance_triangular_attn": _protenix_attention,
        **_protenix.overriding(f"{package}.layers:Attention.forward", triangle_attention=_protenix_setting),
    }
    if not _has_cuequivariance():
        multiplication = f"{package}.triangular:TriangleMultiplicativeUpdate.forward"
        functions |= _protenix.overriding(multiplication, triangle_multiplicative="torch")
    _protenix.apply(functions)


def unpatch_protenix() -> None:
    """Undo `patch_protenix`. It does nothing if Protenix is not patched."""
    _protenix.undo()


def patch_openfold3() -> None:
    """Like `patch_boltz`, for OpenFold3, whichever attention kernel its settings select."""
    package = "openfold3.core.model"
    attention, layer = f"{package}.primitives.attention", f"{package}.layers.triangular_attention:TriangleAttention"
    functions = {
        f"{attention}:_cueq_triangle_attn": _openfold3_attention,
        # This flag outranks those of the other kernels, but may not be combined with `use_lma`.
        **_openfold3.overriding(f"{layer}.forward", use_cueq_triangle_kernels=True, use_lma=False),
    }
    if not _has_cuequivariance():
        # The block, not the layer, because the flag also decides which of them adds the residual.
        multiplications = f"{package}.latent.base_blocks:PairBlock.tri_mul_out_in"
        functions |= _openfold3.overriding(multiplications, use_cueq_triangle_kernels=False)
    guards = {f"{attention}:cueq_is_installed": True, f"{attention}:cueq_would_fall_back": lambda *_, **__: False}
    _openfold3.apply(functions, guards)


def unpatch_openfold3() -> None:
    """Undo `patch_openfold3`. It does nothing if OpenFold3 is not patched."""
    _openfold3.undo()


def _has_cuequivariance() -> bool:
    """Its front end installs without its kernels."""
    return all(importlib.util.find_spec(name) for name in ("cuequivariance_torch", "cuequivariance_ops_torch"))


def _padded(x: Any) -> Any:
    """What is not a tensor passes through, for the checks to refuse."""
    return x[(None,) * (_RANK - x.ndim)] if isinstance(x, Tensor) and x.ndim < _RANK else x


def _elementwise(function: Callable[..., Tensor], q: Tensor, **tensors: Tensor) -> Tensor:
    """For tensors with q's axes. PyTorch's own operators refuse a mix of DTensors and plain tensors."""
    (axes,) = attention_axes(q, None).results
    result: Tensor = on_shards(function, Axes("triangle_attention", dict.fromkeys(tensors, axes), (axes,)), **tensors)
    return result


def _boltz_attention(q: Tensor, k: Tensor, v: Tensor, tri_bias: Tensor, mask: Tensor, scale: float) -> Tensor:
    return _attend(q, k, v, [tri_bias], mask, scale)


def _protenix_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor, scale: float) -> Tensor:
    """The caller takes `[0]` to drop cuEquivariance's padding, which from a batch would take the first protein."""
    return _attend(q, k, v, [bias], mask, scale)[None]


def _protenix_setting(arguments: Mapping[str, Any]) -> str:
    """Protenix sends short chains to PyTorch in any case, but leaves out the scale unless that was asked for."""
    return "cuequivariance" if arguments["q_x"].shape[-2] > _LONGEST_PROTENIX_FALLBACK else "torch"


def _openfold3_attention(q: Tensor, k: Tensor, v: Tensor, biases: Sequence[Tensor], scale: float) -> Tensor:
    return _attend(q, k, v, biases, None, scale).transpose(-2, -3)


def _attend(q: Tensor, k: Tensor, v: Tensor, biases: Sequence[Tensor], mask: Tensor | None, scale: float) -> Tensor:
    """The result has q's rank, since the patches also bring calls that the models would not make to cuEquivariance."""
    if not any([has_pairs_for_each_row(bias) for bias in biases]):  # noqa: C419
        return pair_bias_attention(q, k, v, biases, mask, scale=scale)
    # `chunk_layer` gives each row of a batch its own copy of the pair bias, so each row is a batch entry here.
    q, k, v, *biases = [x.unsqueeze(-4) for x in (q, k, v, *biases)]
    return pair_bias_attention(q, k, v, biases, None if mask is None else mask.unsqueeze(-4), scale=scale).squeeze(-4)
