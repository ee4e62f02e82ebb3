"""Finds barriers that a Gluon kernel initialises and never uses.

Triton gives their shared memory to other data. When the GPU then switches between processes, that data is corrupted,
so the fault shows only now and then, and only on a shared GPU.
"""

import re


def unused_barriers(ttgir: str) -> list[str]:
    """The barriers that are not handed to the partitions of a kernel that has some."""
    partitions = re.search(r"ttg\.warp_specialize\((.*?)\)", ttgir)
    if partitions is None:
        return []
    barriers = re.findall(r"(%\w+) = ttg\.local_alloc .*memdesc<\d+x1xi64,", ttgir)
    return [barrier for barrier in barriers if barrier not in partitions[1].split(", ")]
