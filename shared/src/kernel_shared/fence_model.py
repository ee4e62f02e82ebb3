"""The rule that `gluon_model` holds a kernel's use of shared memory to.

A TMA copy or a matmul can overtake an ordinary load or store, even one before a barrier. It cannot once every thread
that took part has run `fence_async_shared`, and has then reached a barrier.
"""

import threading
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np


class MissingFenceError(RuntimeError):
    """On a GPU, the kernel would now and then give a wrong result."""


@dataclass
class _Progress:
    """How many ordinary accesses a partition has made, has fenced, and has fenced before a barrier."""

    made: int = 0
    fenced: int = 0
    finished: int = 0


class _Partition(threading.local):
    def __init__(self) -> None:
        self.progress = _Progress()


_partition = _Partition()


def fence() -> None:
    _partition.progress.fenced = _partition.progress.made


def barrier() -> None:
    _partition.progress.finished = _partition.progress.fenced


class _Access(NamedTuple):
    kind: Literal["load", "store"]
    region: np.ndarray[Any, Any]
    maker: _Progress
    number: int


class Accesses:
    """The ordinary accesses to one allocation that could still be overtaken."""

    def __init__(self) -> None:
        self._accesses: list[_Access] = []

    def add(self, kind: Literal["load", "store"], region: np.ndarray[Any, Any]) -> None:
        _partition.progress.made += 1
        self._accesses.append(_Access(kind, region, _partition.progress, _partition.progress.made))

    def check(self, unit: str, region: np.ndarray[Any, Any], *, writes: bool) -> None:
        """Call it when an asynchronous `unit` starts to use `region`."""
        self._accesses = [access for access in self._accesses if access.number > access.maker.finished]
        for access in self._accesses:
            if (writes or access.kind == "store") and np.may_share_memory(access.region, region):
                raise MissingFenceError(
                    f"{unit} can overtake an ordinary {access.kind}; put fence_async_shared and a barrier between them"
                )
