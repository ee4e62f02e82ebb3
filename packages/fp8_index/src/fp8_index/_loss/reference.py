"""`indexer_loss` in plain PyTorch. It holds every head's product with every selected key."""

import torch
from torch import Tensor

from .._common.attention.heads import autocast, without_autocast
from .._sparse.reference import select_rows
from .checks import check_loss


def indexer_loss(q: Tensor, k: Tensor, weights: Tensor, indices: Tensor, target: Tensor) -> Tensor:
    """See `indexer_loss` in the package."""
    q, k = autocast(q, k)
    check_loss(q, k, weights, indices, target)
    exact = torch.promote_types(q.dtype, torch.float32)
    keys, live = select_rows(k.to(exact), indices)
    target = target.detach().to(exact).where(live, 0)
    total = target.sum(1, keepdim=True)
    counts = total != 0
    # A row that does not count may hold NaN, which a weight of zero would not remove.
    queries, weights = q.to(exact).where(counts[..., None], 0), weights.to(exact).where(counts, 0)
    with without_autocast(q.device):
        scores = ((queries @ keys.where(counts[..., None], 0).mT).relu() * weights[..., None]).sum(1)
    logarithms = scores.masked_fill(~live & counts, -torch.inf).log_softmax(1).where(live, 0)
    shares = target / total.where(counts, 1)
    return (shares.xlogy(shares) - shares * logarithms).sum(1)
