"""The call behind the public functions and the integrations."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .. import reference
from .._common.arguments import KERNEL_FLOATS, check_number, check_tensor
from .._common.attention.heads import autocast, resolve_scale
from .._common.dispatch import uses_triton
from .._common.launch_cache import Tensors, find_call
from .._common.operators import Operator
from .._common.sharding import is_sharded, on_shards
from .axes import attention_axes
from .checks import check_attention
from .dropout import draw_noise
from .inputs import Inputs, Options, as_batches, is_plain, tokens_first
from .ops import FORWARD, FORWARD_WITH_OPTIONS

_PLAIN_OPTIONS = Options._fields.index("left")


def attend(inputs: Inputs, options: Options) -> Any:
    """The output and the log-sum-exp."""
    if is_plain(inputs, options):
        return attend_plain(inputs.q, inputs.k, inputs.v, inputs.key_mask, inputs.query_mask, options)
    q, k, v = autocast(*inputs[:3])
    inputs = Inputs(q, k, v, *inputs[3:])
    check_number("dropout_p", options.dropout_p)
    if options.dropout_p != 0 and (type(q) is Tensor or not is_sharded(q)) and _check_for_kernels(inputs, options):
        inputs = inputs._replace(noise=draw_noise(*as_batches(inputs, options, q, k)))
    key, call = find_call(attend, inputs, options)
    return _first_call(FORWARD_WITH_OPTIONS, key, inputs, options) if call is None else call(*inputs)


def attend_plain(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, query_mask: Tensor | None, options: Options
) -> Any:
    """For a call that `is_plain`. It spares the host the longer records."""
    tensors = (*autocast(q, k, v), key_mask, query_mask)
    key, call = find_call(attend_plain, tensors, options[:_PLAIN_OPTIONS])
    return _first_call(FORWARD, key, tensors, options) if call is None else call(*tensors)


def _first_call(operator: Operator, key: Hashable | None, tensors: Tensors, options: Options) -> Any:
    inputs = Inputs(*tensors)
    if is_sharded(*tensors):
        return _attend_on_shards(inputs, options)
    if not _check_for_kernels(inputs, options):
        return _attend_by_reference(inputs, options)
    options = options._replace(scale=resolve_scale(options.scale, inputs.q), dropout_p=float(options.dropout_p))
    return operator.prepare(key, tensors, options)(*tensors)


def _check_for_kernels(inputs: Inputs, options: Options) -> bool:
    """Checks the arguments, and returns whether the kernels are to run."""
    check_attention(inputs, options)
    if not uses_triton(options.backend, inputs.q.device):
        return False
    check_tensor("q", inputs.q, KERNEL_FLOATS)
    if inputs.bias is not None:
        check_tensor("bias", inputs.bias, (torch.bool, *KERNEL_FLOATS))
    # Without keys there is nothing to launch, and only the sinks' own log-sum-exp to return.
    return inputs.sinks is None or as_batches(inputs, options, inputs.k)[0].shape[1] > 0


def _attend_on_shards(inputs: Inputs, options: Options) -> Any:
    def attend_locally(**local: Any) -> Any:
        return attend(Inputs(**local), options)[: 2 if options.return_lse else 1]

    check_attention(inputs, options)
    given = dict(zip(Inputs._fields, inputs._replace(noise=None), strict=True))  # Each rank draws its own noise.
    return on_shards(attend_locally, attention_axes(inputs, options), **given)


def _attend_by_reference(inputs: Inputs, options: Options) -> Any:
    q, k, v = tokens_first(options, *inputs[:3])
    shared: dict[str, Any] = {
        "causal": options.causal,
        "scale": options.scale,
        "window": (options.left, options.right),
        "softcap": options.softcap,
        "sinks": inputs.sinks,
        "dropout_p": options.dropout_p,
        "return_lse": True,
    }
    if inputs.cu_seqlens_q is not None:
        return reference.packed_attention(q, k, v, inputs.cu_seqlens_q, inputs.cu_seqlens_k, **shared)
    return reference.padded_attention(
        q,
        k,
        v,
        inputs.key_mask,
        query_mask=inputs.query_mask,
        segment_ids=inputs.segment_ids,
        bias=inputs.bias,
        **shared,
    )
