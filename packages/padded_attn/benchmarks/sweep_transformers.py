"""Runs each of transformers' model types, tiny and in training mode, with padded_attn and with eager attention.

It prints a line per type and then the counts, and fails if a model crashes or differs. Name types to run only those.
"""

import argparse
import copy
import sys
import warnings
from collections import Counter
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from kernel_shared.tiny_models import build, candidates, padded_batch
from padded_attn.integrations import transformers as integration

TOLERANCE = 1e-3
FAILURES = ("differs", "crashes")


def train_step(model: Any, device: str, pad_left: bool) -> tuple[Tensor, Tensor]:
    """The output at the real tokens, and every parameter's gradient. Eager attention has no rule for padded queries."""
    inputs = {name: x.to(device) for name, x in padded_batch(model, pad_left).items()}
    torch.manual_seed(0)
    result = model.to(device)(**inputs)
    values = result.values() if isinstance(result, dict) else result
    out = next(x for x in values if isinstance(x, Tensor) and x.requires_grad)
    if "attention_mask" in inputs and out.shape[:2] == inputs["attention_mask"].shape:
        out = out[inputs["attention_mask"].bool()]
    out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(device))
    gradients = torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])
    return out.detach().double(), gradients.double()


def eager_results(model_type: str, device: str, pad_left: bool) -> tuple[Any, tuple[Tensor, Tensor]]:
    error: Exception = ValueError("no tiny configuration is valid")
    for config in candidates(model_type):
        try:
            results = train_step(build(copy.deepcopy(config), "eager"), device, pad_left)
            if all(x.isfinite().all() and x.any() for x in results):
                return config, results
            error = ValueError("eager attention's results are zero or not finite")
        except Exception as caught:
            error = caught
    raise error


def judge(model_type: str, device: str, pad_left: bool = True) -> tuple[str, str]:
    """The outcome, and a remark."""
    try:
        config, expected = eager_results(model_type, device, pad_left)
    except Exception as error:
        return "not built", describe(error)
    with (
        mock.patch.object(integration, "attend", wraps=vars(integration)["attend"]) as attend,
        mock.patch.object(integration, "attend_by_sdpa", wraps=vars(integration)["attend_by_sdpa"]) as fall_back,
    ):
        try:
            model = build(config, "padded_attn")
            actual = train_step(model, device, pad_left)
        except Exception as error:
            refused = isinstance(error, NotImplementedError) and "padded_attn" in str(error)
            return "refused" if refused else "crashes", describe(error)
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return "differs", "other parameters have gradients"
    errors = [float((got - wanted).norm() / wanted.norm()) for got, wanted in zip(actual, expected, strict=True)]
    remark = f"output {errors[0]:.0e}, gradients {errors[1]:.0e}"
    if not all(error < TOLERANCE for error in errors):
        # A causal layer's left padding sees no key, and a recurrence may carry its result on to the real tokens.
        outcome, unpadded = judge(model_type, device, False) if pad_left else ("differs", "")
        return ("right padding", unpadded) if outcome == "matches" else ("differs", remark)
    if fall_back.called:
        return "falls back", remark
    if attend.called:
        return "matches", remark
    return "no call" if model.config._attn_implementation == "padded_attn" else "own attention", remark


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=sorted(MODEL_MAPPING_NAMES))
    parser.add_argument("--fallback", choices=["sdpa"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if arguments.device == "cpu":
        sys.modules["fla"] = None  # type: ignore[assignment]  # Hybrid models would call its GPU kernels.
    integration.register(fallback=arguments.fallback)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    torch.backends.cudnn.allow_tf32 = False
    counts: Counter[str] = Counter()
    for model_type in arguments.model_types:
        outcome, remark = judge(model_type, arguments.device)
        counts[outcome] += 1
        print(f"{model_type:36}{outcome:15}{remark}", flush=True)
    print(f"\ntransformers {transformers.__version__} on {arguments.device}: {dict(counts.most_common())}")
    raise SystemExit(any(counts[outcome] for outcome in FAILURES))


if __name__ == "__main__":
    main()
