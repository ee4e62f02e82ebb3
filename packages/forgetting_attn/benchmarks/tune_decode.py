"""Times candidate rows for `_decode/tuning.py`."""

from functools import partial

from decode_workloads import GROUPED_128, ONE_LONG, ONE_SHORT, UNGROUPED_64, ours

from forgetting_attn._decode import tuning
from forgetting_attn._decode.tuning import HOPPER, DecodeTiles
from kernel_shared import sweep
from kernel_shared.measure import Case


def with_programs(row: DecodeTiles, *counts: int) -> list[DecodeTiles]:
    """These need no kernel of their own."""
    return [row._replace(programs_per_multiprocessor=count) for count in counts]


CANDIDATES = {
    UNGROUPED_64: [
        *(DecodeTiles(*row) for row in [(128, 4, 2), (256, 8, 3), (64, 4, 3), (64, 2, 3), (32, 1, 3)]),
        *with_programs(HOPPER[64], 6, 32),
    ],
    GROUPED_128: [
        *(DecodeTiles(*row) for row in [(64, 4, 2), (128, 8, 3), (32, 4, 4), (32, 2, 3), (16, 1, 4)]),
        *with_programs(HOPPER[128], 6, 32),
    ],
    ONE_LONG: [*with_programs(HOPPER[128], 2, 4, 6, 8), *with_programs(DecodeTiles(32, 2, 3), 5, 16)],
    ONE_SHORT: [HOPPER[128]._replace(shortest_split=keys) for keys in (128, 512)],
}


def cases() -> list[Case]:
    return [
        case
        for requests, rows in CANDIDATES.items()
        for case in sweep.candidates(str(requests), partial(ours, requests), tuning, "select_tiles", rows)
    ]


if __name__ == "__main__":
    sweep.main(cases())
