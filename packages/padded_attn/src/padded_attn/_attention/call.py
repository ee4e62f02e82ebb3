"""The call behind the public function and the integrations."""

from typing import Any

from torch import Tensor

from .. import reference
from .._common.arguments import KERNEL_FLOATS, check_tensor
from .._common.attention.heads import autocast, resolve_scale
from .._common.dispatch import uses_triton
from .._common.launch_cache import find_call
from .checks import check_attention
from .ops import FORWARD, Options, tokens_first


def attend(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, query_mask: Tensor | None, options: Options
) -> Any:
    """The output and the log-sum-exp."""
    tensors = (*autocast(q, k, v), key_mask, query_mask)
    key, call = find_call(attend, tensors, options)
    if call is None:
        q, k, v = tokens_first(options, *tensors[:3])  # type: ignore[arg-type]
        check_attention(q, k, v, key_mask, query_mask, options)
        if not uses_triton(options.backend, q.device):
            return reference.padded_attention(
                q, k, v, key_mask, query_mask=query_mask, causal=options.causal, scale=options.scale, return_lse=True
            )
        check_tensor("q", q, KERNEL_FLOATS)
        call = FORWARD.prepare(key, tensors, options._replace(scale=resolve_scale(options.scale, q)))
    return call(*tensors)
