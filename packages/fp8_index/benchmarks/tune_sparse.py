"""Times candidate rows for `_sparse/tuning.py` and `_loss/tuning.py`. A time includes the call's other kernels."""

from functools import partial
from typing import Any

from sparse_workloads import DECODING, PREFILL, forward, forward_and_backward, target_and_loss

from fp8_index._loss import tuning as loss_tuning
from fp8_index._loss.tuning import Tiles as LossTiles
from fp8_index._sparse import tuning
from fp8_index._sparse.tuning import Pipeline, Tiles
from kernel_shared import gpu_ms, sweep
from kernel_shared.measure import Case

TRAINING = PREFILL[1]._replace(queries=1056)
FEW_HEADS = [tuning.PIPELINED, Tiles(16, 64, 4, 2), Tiles(16, 64, 4, 3), Tiles(16, 128, 8, 2)]
CANDIDATES: list[tuple[Any, str, Any, Any, list[Any]]] = [
    (tuning, "forward", forward, PREFILL[1], [Pipeline(144), Pipeline(144, 64, 2)]),
    (tuning, "forward", forward, PREFILL[3], FEW_HEADS),
    (tuning, "forward", forward, DECODING[4], [tuning.HOPPER_FORWARD]),
    (tuning, "forward", forward, DECODING[5], [tuning.HOPPER_FORWARD]),
    (tuning, "grad_q", forward_and_backward, TRAINING, [tuning.HOPPER_GRAD_Q]),
    (
        tuning,
        "grad_kv",
        forward_and_backward,
        TRAINING,
        [tuning.HOPPER_GRAD_KV],
    ),
    (tuning, "target", target_and_loss, TRAINING, [Tiles(128, 256, 8, 3), Tiles(128, 128, 4, 4)]),
    (loss_tuning, "loss", target_and_loss, TRAINING, [LossTiles(128, 4, 3), LossTiles(64, 4, 2)]),
    (loss_tuning, "loss_gradients", target_and_loss, TRAINING, [LossTiles(64, 8, 2), LossTiles(32, 4, 3)]),
]


def cases() -> list[Case]:
    result = []
    for module, kernel, prepare, layer, rows in CANDIDATES:
        timer = partial(gpu_ms, repeats=5)
        result += sweep.candidates(
            f"{kernel}, {layer}", partial(prepare, layer), module, f"select_{kernel}", rows, timer
        )
    return result


if __name__ == "__main__":
    sweep.main(cases())
