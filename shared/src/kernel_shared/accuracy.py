"""Comparison of a kernel's result with a float64 reference."""

import torch

# For the half types, one step of the type. For float32, the few dozen roundings of a long sum and an approximate exp.
RMS_FLOOR = {torch.bfloat16: 2.0**-7, torch.float16: 2.0**-10, torch.float32: 2.0**-18, torch.float64: 2.0**-44}
ROW_ALLOWANCE = 8
"""How many times the whole tensor's budget the worst row may use."""


def rms_ratio(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The RMS of the error over the RMS of `expected`, where that is finite."""
    error, signal = _error_and_signal(actual, expected)
    return 0.0 if not error.any() else (error.norm() / signal.norm()).item()


def assert_close(
    actual: torch.Tensor,
    expected: torch.Tensor,
    *,
    rms: float | None = None,
    eager: torch.Tensor | None = None,
    atol: float = 0.0,
    name: str = "result",
) -> None:
    """Fail unless `actual` matches `expected` as a whole, row by row, and exactly where either is not finite.

    The budget, an RMS error relative to the RMS of `expected`, is `rms` if given. Otherwise it is the floor for
    `actual`'s dtype, plus twice the error of `eager` (plain PyTorch in that dtype) if given. `atol` is for results
    that cancel to zero, where no relative error is meaningful.
    """
    if actual.shape != expected.shape:
        raise AssertionError(f"{name} has shape {list(actual.shape)}, expected {list(expected.shape)}")
    if actual.numel() == 0:
        return
    expected = expected.to(actual.device)
    for kind, is_kind in (("NaN", torch.isnan), ("+inf", torch.isposinf), ("-inf", torch.isneginf)):
        differs = is_kind(actual) != is_kind(expected)
        if differs.any():
            first = differs.nonzero()[0].tolist()
            raise AssertionError(f"{name}: {kind} differs at {int(differs.sum())} positions, first at {first}")
    if rms is None:
        rms = RMS_FLOOR[actual.dtype] + (0.0 if eager is None else 2 * rms_ratio(eager, expected))

    error, signal = _error_and_signal(actual, expected)
    total_error, total_signal = _rms(error.flatten()), _rms(signal.flatten())
    if not total_error <= rms * total_signal + atol:
        raise AssertionError(f"{name}: RMS error is {total_error / total_signal:.3g} of the signal, budget {rms:.3g}")
    row_scale = torch.maximum(_rms(signal), total_signal)
    excess = _rms(error) - ROW_ALLOWANCE * (rms * row_scale + atol)
    if excess.max() > 0:
        worst = tuple(int(index) for index in torch.unravel_index(excess.argmax(), excess.shape))
        ratio = _rms(error)[worst] / row_scale[worst]
        raise AssertionError(f"{name}: row {list(worst)} is off by {ratio:.3g}, budget {ROW_ALLOWANCE * rms:.3g}")


def _error_and_signal(actual: torch.Tensor, expected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    actual, expected = torch.atleast_2d(actual.detach().double(), expected.detach().to(actual.device).double())
    finite = expected.isfinite()
    return (actual - expected).where(finite, 0.0), expected.where(finite, 0.0)


def _rms(rows: torch.Tensor) -> torch.Tensor:
    return rows.square().mean(-1).sqrt()
