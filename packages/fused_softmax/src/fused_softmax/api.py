"""The public functions."""

from collections.abc import Sequence

from torch import Tensor

from . import reference
from ._common.arguments import KERNEL_FLOATS, check_tensor
from ._common.attention.heads import autocast, resolve_scale
from ._common.dispatch import Backend, uses_triton
from ._common.launch_cache import find_call
from ._common.sharding import is_sharded, on_shards
from ._pair_bias import ops as pair_ops
from ._pair_bias.axes import attention_axes
from ._pair_bias.checks import check_attention
from ._pair_bias.inputs import Inputs, sort_biases
from ._softmax import checks, ops
from ._softmax.axes import softmax_axes


def fused_softmax(
    input: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | Sequence[Tensor] | None = None,
    *,
    scale: float = 1.0,
    out: Tensor | None = None,
    backend: Backend = None,
) -> Tensor:
    """The softmax of `scale * input + bias` over the last axis, leaving out what `mask` hides.

    Args:
        input: `[..., K]` in fp16, bf16 or fp32, with any strides. AlphaFold's is `[B, N, H, Q, K]`.
        mask: Bool, integer or float, where zero means hidden. With the input's rank it broadcasts. With a lower rank
            it names the leading axes and the last one, as in `[B, N, K]` or `[B, K]`.
        bias: A tensor, or a sequence of up to two, that broadcasts to the input's shape. The product and each sum are
            rounded as eager PyTorch rounds them: to the input's dtype, or to float32 from a bias of another dtype on.
            What would overflow fp16 stays in float32.
        scale: Multiplies the input but not the biases.
        out: Where to write the result. `out=input` works in place, and saves memory when no gradient is needed.
        backend: "triton", "reference", or `None` for Triton on a GPU and the reference on the CPU.

    Returns:
        `out`, or a new tensor of the input's shape and dtype. A hidden position gives exactly 0 whatever it holds,
        except that a wholly hidden row is uniform. Neither has a gradient. Otherwise NaN and infinities behave as in
        `torch.softmax`. Gradients flow to the input and to each bias; second derivatives need `backend="reference"`.
    """
    biases = () if bias is None else bias if isinstance(bias, Sequence) else (bias,)
    tensors, options = (input, mask, *biases, None, None)[:4], ops.Options(scale, len(biases), backend)
    if out is not None:
        tensors += (out,)
    key, call = find_call(fused_softmax, tensors, options)
    if call is None:
        if is_sharded(*tensors):
            checks.check_arguments(input, mask, bias, scale, out, for_kernel=False)
            given = {"input": input, "mask": mask, "bias": bias, "out": out}
            return on_shards(fused_softmax, softmax_axes(input, mask), **given, scale=scale, backend=backend)
        if not uses_triton(backend, checks.device_of(input)):
            return reference.fused_softmax(input, mask, bias, scale=scale, out=out)
        checks.check_arguments(input, mask, bias, scale, out, for_kernel=True)
        call = ops.prepare(key, tensors, options._replace(scale=float(scale)))
    results = call(*tensors)
    return results[0] if out is None else out


def pair_bias_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | Sequence[Tensor] | None = None,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    backend: Backend = None,
) -> Tensor:
    """`fused_softmax(q @ k.mT, mask, bias, scale=scale) @ v`, with float32 logits that are never stored.

    It serves triangle attention, MSA row attention, and attention with pair bias, in which R is 1.

    Args:
        q: `[..., R, H, Q, D]` in fp16, bf16 or fp32, with any strides. D is from 1 to 128.
        k: `[..., R, H, K, D]`.
        v: Like `k`.
        bias: A pair bias that broadcasts to `[..., 1, H, Q, K]`, a mask bias that broadcasts to `[..., R, 1, 1, K]`,
            or a sequence of both, in any float dtypes. A mask bias of -1e8 or less hides, as `mask` does.
        mask: `[..., R, K]` or `[..., R, 1, 1, K]`, where any axis may be 1. Zero hides.
        scale: Defaults to `D ** -0.5`.
        backend: "triton", "reference", or `None` for Triton on a GPU and the reference on the CPU.

    Returns:
        A tensor like q, and laid out as q is. A hidden key has no effect, even as NaN, except that a row whose keys are
        all hidden gives the mean of v, and no gradient to q, k or the bias. Gradients flow to q, k, v and the pair
        bias. A mask bias that requires one is refused.
    """
    q, k, v = autocast(q, k, v)
    tensors, options = (q, k, v, *sort_biases(bias), mask), pair_ops.Options(scale, backend)
    key, call = find_call(pair_bias_attention, tensors, options)
    if call is None:
        check_attention(Inputs(*tensors), scale)
        if is_sharded(*tensors):
            given = {"q": q, "k": k, "v": v, "bias": bias, "mask": mask}
            return on_shards(pair_bias_attention, attention_axes(q, mask), **given, scale=scale, backend=backend)
        if not uses_triton(backend, q.device):
            return reference.pair_bias_attention(q, k, v, bias, mask, scale=scale)
        check_tensor("q", q, KERNEL_FLOATS)
        call = pair_ops.FORWARD.prepare(key, tensors, options._replace(scale=resolve_scale(scale, q)))
    return call(*tensors)[0]
