"""Prints the job lists of the GitHub workflow, from the tables in `gpus.py`. It needs only Python."""

import json

from .gpus import GPU_FOR, RUNNERS, TRITONS, Card


def gpu_jobs() -> list[dict[str, str]]:
    jobs = []
    for package, requirement in GPU_FOR.items():
        labels = [
            label for label, capability in RUNNERS.items() if requirement.is_met_by(Card("", "nvidia", capability))
        ]
        if not labels:
            raise SystemExit(f"{package} needs {requirement}, and RUNNERS in ci/gpus.py has none.")
        jobs += [{"package": package, "runner": label} for label in labels]
    return jobs


def compile_jobs() -> list[dict[str, str]]:
    return [{"package": package, "triton": triton} for package in GPU_FOR for triton in TRITONS]


if __name__ == "__main__":
    print(f"gpu={json.dumps(gpu_jobs())}\ncompiles={json.dumps(compile_jobs())}")
