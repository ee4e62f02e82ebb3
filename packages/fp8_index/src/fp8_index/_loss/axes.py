"""The axes over which DTensors may be sharded. A score sums over the heads before the softmax, so they stay whole."""

from .._common.sharding import Axes

LOSS_AXES = Axes(
    "indexer_loss",
    {"q": "queries _ _", "k": "_ _", "weights": "queries _", "indices": "queries _", "target": "queries _"},
    ("queries",),
)
