"""Runs each of transformers' model types, tiny, before and after `patch`, and counts the kernel's launches.

It prints a line per type that rotates and then the counts. It fails if a patched model crashes or differs, or if the
report is sure of a layer that was called and launched nothing. Name types to run only those.
"""

import argparse
import inspect
import math
import os
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported.
    sys.modules["fla"] = None  # type: ignore[assignment]  # Hybrid models would call its GPU kernels.

import pytest
import transformers
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from kernel_shared.testing import watch_launches
from kernel_shared.tiny_models import build, candidates, padded_batch
from rotary._rotate import tuning
from rotary.integrations.transformers import patch

TOLERANCE = 1e-4
FAILURES = ("differs", "crashes", "false claim")
UNCOUNTED = ("not built", "no rotation")
# This is wider than the names that `patch` looks for, so that what it overlooks counts against it.
ROTATES = re.compile(r"apply\w*(rot|rope)|rotate_")


class Pass(NamedTuple):
    outputs: list[Tensor]
    own_rotations: set[str]
    """The model's own rotation functions that were called."""
    called: set[str]
    launches: Counter[str]
    """By the innermost module that was running."""


def calls_of(model: Any, device: str) -> list[Callable[[], Any]]:
    """The model's forward pass, and that of each vision tower that takes a grid of patches, as Qwen-VL's do."""
    calls: list[Callable[[], Any]] = [
        partial(model, **{name: x.to(device) for name, x in padded_batch(model, False).items()})
    ]
    for tower in model.modules():
        if hasattr(tower, "patch_embed") and list(inspect.signature(tower.forward).parameters)[1:2] == ["grid_thw"]:
            patches = torch.randn(16, math.prod(next(tower.patch_embed.parameters()).shape[1:]), device=device)
            call = partial(tower, patches, torch.tensor([[1, 4, 4]], device=device))
            calls = [call] if tower is model else [*calls, call]
    return calls


@torch.no_grad()
def observe(model: Any, calls: list[Callable[[], Any]]) -> Pass:
    seen, running = Pass([], set(), set(), Counter()), []

    def trace(frame: FrameType, *_: object) -> None:
        code = frame.f_code
        if "modeling_" in code.co_filename and ROTATES.search(code.co_name):
            seen.own_rotations.add(code.co_name)

    def enter(name: str, *_: object) -> None:
        running.append(name)
        seen.called.add(name)

    def leave(*_: object) -> None:
        running.pop()

    # A norm that has a hook is not fused.
    layers = [(name, module) for name, module in model.named_modules() if any(module.children())]
    hooks = [module.register_forward_pre_hook(partial(enter, name)) for name, module in layers]
    hooks += [module.register_forward_hook(leave) for _, module in layers]
    with pytest.MonkeyPatch.context() as monkeypatch:
        watch_launches(lambda _: seen.launches.update(running[-1:]), monkeypatch)
        torch.manual_seed(0)
        sys.settrace(trace)
        try:
            leaves = tree_leaves([call() for call in calls])
        finally:
            sys.settrace(None)
    for hook in hooks:
        hook.remove()
    seen.outputs.extend(x.double() for x in leaves if isinstance(x, Tensor) and x.is_floating_point())
    return seen


def unpatched(model_type: str, device: str) -> tuple[Any, list[Callable[[], Any]], Pass]:
    error: Exception = ValueError("no tiny configuration is valid")
    for config in candidates(model_type):
        try:
            model = build(config, "eager").to(device).eval()
            calls = calls_of(model, device)
            seen = observe(model, calls)
            if any(x.any() for x in seen.outputs) and all(x.isfinite().all() for x in seen.outputs):
                return model, calls, seen
            error = ValueError("its results are zero or not finite")
        except Exception as caught:
            error = caught.with_traceback(None)
    raise error


def judge(model_type: str, device: str, fuse_norm: bool) -> tuple[str, str]:
    """The outcome, and a remark."""
    try:
        model, calls, before = unpatched(model_type, device)
    except Exception as error:
        return "not built", repr(error)
    if not before.own_rotations:
        return "no rotation", ""
    try:
        report = patch(model, fuse_norm=fuse_norm)
        after = observe(model, calls)
    except Exception as error:
        return "crashes", repr(error)
    pairs = zip(after.outputs, before.outputs, strict=True)
    difference = max(float((got - wanted).norm() / wanted.norm()) for got, wanted in pairs if wanted.any())
    if not difference < TOLERANCE or not all(x.isfinite().all() for x in after.outputs):
        return "differs", f"by {difference:.0e}"
    promised = (report.patched.keys() - report.conditional.keys()) & after.called
    if wrong := (promised - after.launches.keys()) | (report.ran ^ after.launches.keys()):
        return "false claim", min(wrong)
    remark = f"{after.launches.total()} launches, " + (f"off by {difference:.0e}" if difference else "same bits")
    # A function that only hands parts of a head to another does no arithmetic of its own.
    if left := after.own_rotations - {"apply_multidimensional_rope"}:
        return "partly served" if after.launches else "not served", f"{remark}, still calls {', '.join(sorted(left))}"
    return "served", remark + (f", norms fused in {len(report.fused)} layers" if report.fused else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=sorted(MODEL_MAPPING_NAMES))
    parser.add_argument("--fuse-norm", action="store_true")
    parser.add_argument("--all", action="store_true", help="also print the types that are not built or do not rotate")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":  # The interpreter's time goes by the number of programs, and some images do not shrink.
        tuning.PORTABLE = tuning.PORTABLE._replace(tile_bytes=1 << 18)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    for model_type in arguments.model_types:
        outcome, remark = judge(model_type, device, arguments.fuse_norm)
        counts[outcome] += 1
        if arguments.all or outcome not in UNCOUNTED:
            print(f"{model_type:36}{outcome:15}{remark[:200]}", flush=True)
    rotating = counts.total() - sum(counts[outcome] for outcome in UNCOUNTED)
    print(f"\ntransformers {transformers.__version__} on {device}: {dict(counts.most_common())}")
    print(f"Served: {counts['served']} of {rotating} types that rotate")
    raise SystemExit(any(counts[outcome] for outcome in FAILURES))


if __name__ == "__main__":
    main()
