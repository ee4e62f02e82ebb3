"""Tiles for the indexer's loss. `benchmarks/tune_sparse.py` times candidates. They fit a consumer card."""

from typing import NamedTuple


class Tiles(NamedTuple):
    block_keys: int
    warps: int
    stages: int


LOSS = Tiles(block_keys=64, warps=4, stages=3)
LOSS_GRADIENTS = Tiles(block_keys=64, warps=4, stages=2)


def select_loss() -> Tiles:
    return LOSS


def select_loss_gradients() -> Tiles:
    return LOSS_GRADIENTS
