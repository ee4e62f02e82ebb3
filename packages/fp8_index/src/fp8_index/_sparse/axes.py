"""The axes over which DTensors may be sharded. Any query may select any row of `kv`, so every rank holds all of it."""

from .._common.sharding import Axes

_SELECTION = {"q": "queries heads _", "kv": "_", "indices": "queries _"}

ATTENTION_AXES = Axes("sparse_attention", {**_SELECTION, "sinks": "heads"}, ("queries heads _", "queries heads"))
TARGET_AXES = Axes("attention_target", {**_SELECTION, "lse": "queries heads"}, ("queries _",))
