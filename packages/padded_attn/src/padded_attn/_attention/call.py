"""The call behind the public functions and the integrations."""

from typing import Any

from .. import reference
from .._common.arguments import KERNEL_FLOATS, check_tensor
from .._common.attention.heads import autocast, resolve_scale
from .._common.dispatch import uses_triton
from .._common.launch_cache import find_call
from .checks import check_attention
from .dropout import draw_noise
from .inputs import PLAIN_INPUTS, Inputs, Options, as_batches, is_plain, tokens_first
from .ops import FORWARD, FORWARD_WITH_OPTIONS


def attend(inputs: Inputs, options: Options) -> Any:
    """The output and the log-sum-exp."""
    operator, others = FORWARD, inputs[3:PLAIN_INPUTS]
    if not is_plain(inputs, options):
        if options.dropout_p != 0 and _check_for_kernels(Inputs(*autocast(*inputs[:3]), *inputs[3:]), options):
            inputs = inputs._replace(noise=draw_noise(*as_batches(inputs, options, inputs.q, inputs.k)))
        operator, others = FORWARD_WITH_OPTIONS, inputs[3:]
    tensors: Any = (*autocast(*inputs[:3]), *others)
    key, call = find_call(attend, tensors, options)
    if call is None:
        inputs = Inputs(*tensors)
        if not _check_for_kernels(inputs, options):
            return _attend_by_reference(inputs, options)
        scale = resolve_scale(options.scale, inputs.q)
        call = operator.prepare(key, tensors, options._replace(scale=scale, dropout_p=float(options.dropout_p)))
    return call(*tensors)


def _check_for_kernels(inputs: Inputs, options: Options) -> bool:
    """Checks the arguments, and returns whether the kernels are to run."""
    check_attention(inputs, options)
    if not uses_triton(options.backend, inputs.q.device):
        return False
    check_tensor("q", inputs.q, KERNEL_FLOATS)
    # Without keys there is nothing to launch, and only the sinks' own log-sum-exp to return.
    return inputs.sinks is None or as_batches(inputs, options, inputs.k)[0].shape[1] > 0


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
