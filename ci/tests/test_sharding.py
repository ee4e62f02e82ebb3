"""DTensors, FSDP2 and tensor parallelism on two processes give what one process gives. `sharding/` has the checks."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ci import environment


def test_two_processes_match_one(tmp_path):
    """It is one test because starting the processes takes longer than any check."""
    variables = os.environ | environment.variables(hide_gpu=True) | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

    def run(rank):
        command = [sys.executable, Path(__file__).with_name("sharding") / "rank.py", str(rank), tmp_path]
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)

    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(run, range(2)))
    report = "\n".join(f"Rank {rank}:\n{x.stdout[-200:]}\n{x.stderr}" for rank, x in enumerate(ranks))
    assert [x.returncode for x in ranks] == [0, 0], report
