"""Times candidate rows for `_common/attention/decode/tuning.py`, with gates."""

from functools import partial

from decode_workloads import UNGROUPED_64, ours

from forgetting_attn._common.attention.decode import tuning
from forgetting_attn._common.attention.decode.tuning import HOPPER, HOPPER_TALL, DecodeTiles
from kernel_shared import sweep
from kernel_shared.measure import Case
from kernel_shared.serving_workloads import BATCH, ONE_KEY_HEAD, ONE_LONG, ONE_SHORT


def with_programs(row: DecodeTiles, *counts: int) -> list[DecodeTiles]:
    """These need no kernel of their own."""
    return [row._replace(programs=count) for count in counts]


CANDIDATES = [
    (UNGROUPED_64, [DecodeTiles(16, 128, 4, 2), DecodeTiles(16, 32, 1, 3), *with_programs(HOPPER[64], 2, 8)]),
    (BATCH, [DecodeTiles(16, 128, 8, 3), DecodeTiles(16, 64, 4, 3), *with_programs(HOPPER[128], 3, 6)]),
    (ONE_KEY_HEAD, [DecodeTiles(32, 64, 4, 3, 2), HOPPER_TALL[128]]),
    (ONE_LONG, with_programs(HOPPER[128], 2, 8)),
    (ONE_SHORT, [HOPPER[128]._replace(shortest_split=keys) for keys in (64, 256)]),
]


def cases() -> list[Case]:
    result = []
    for requests, rows in CANDIDATES:
        prepare = partial(ours, requests._replace(gates=UNGROUPED_64.gates))
        result += sweep.candidates(str(requests), prepare, tuning, "select_tiles", rows)
    return result


if __name__ == "__main__":
    sweep.main(cases())
