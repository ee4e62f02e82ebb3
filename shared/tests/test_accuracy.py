"""`assert_close` accepts rounding, and nothing worse."""

import pytest
import torch

from kernel_shared import assert_close
from kernel_shared.accuracy import rms_ratio

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture
def expected():
    return torch.randn(64, 64, 32, dtype=torch.float64)


@pytest.mark.parametrize("dtype", DTYPES)
def test_accepts_one_rounding_but_not_a_coarser_one(expected, dtype):
    assert_close(expected.to(dtype), expected)
    with pytest.raises(AssertionError, match="RMS error"):
        assert_close(expected.to(torch.float8_e4m3fn).to(dtype), expected)


def test_float32_must_be_better_than_tf32(expected):
    with pytest.raises(AssertionError, match="RMS error"):
        assert_close(expected.half().float(), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [1.0, 1e-4, 1e-30])
def test_rejects_zeros_however_small_the_signal(expected, dtype, scale):
    with pytest.raises(AssertionError, match="RMS error is 1 of the signal"):
        assert_close(torch.zeros_like(expected, dtype=dtype), expected * scale)


@pytest.mark.parametrize(("value", "kind"), [(torch.nan, "NaN"), (torch.inf, r"\+inf"), (-torch.inf, "-inf")])
def test_non_finite_values_must_be_in_the_same_places(expected, value, kind):
    clean, here, elsewhere = expected, expected.clone(), expected.clone()
    here[1, 2, 3] = elsewhere[4, 5, 6] = value
    assert_close(here.float(), here)
    for actual, wanted, count in ((here, clean, 1), (clean, here, 1), (here, elsewhere, 2)):
        with pytest.raises(AssertionError, match=rf"{kind} differs at {count} positions, first at \[1, 2, 3\]"):
            assert_close(actual.float(), wanted)


def test_rejects_an_infinity_of_the_wrong_sign():
    with pytest.raises(AssertionError, match="inf differs"):
        assert_close(torch.tensor([1.0, torch.inf]), torch.tensor([1.0, -torch.inf]))


def test_matching_infinities_hide_no_other_error(expected):
    expected[..., 16:] = -torch.inf
    with pytest.raises(AssertionError, match="RMS error"):
        assert_close((expected * 1.1).float(), expected)


def test_rejects_one_bad_row_that_the_total_would_hide(expected):
    actual = expected.bfloat16()
    actual[17, 5] *= 1.25
    assert rms_ratio(actual, expected) < 2**-7
    with pytest.raises(AssertionError, match=r"dq: row \[17, 5\] is off"):
        assert_close(actual, expected, name="dq")


@pytest.mark.parametrize("shape", [(1, 4), (4,), (4, 3), (0, 4)])
def test_rejects_another_shape_even_if_it_broadcasts(shape):
    with pytest.raises(AssertionError, match=r"has shape .* expected \[3, 4\]"):
        assert_close(torch.ones(shape), torch.ones(3, 4))


def test_the_budget_can_be_given_or_taken_from_eager(expected):
    actual = (expected * 1.01).float()
    assert_close(actual, expected, rms=0.011)
    assert_close(actual, expected, eager=expected * 1.006)
    for too_strict in ({"rms": 0.009}, {"eager": expected * 1.004}):
        with pytest.raises(AssertionError, match="RMS error"):
            assert_close(actual, expected, **too_strict)


def test_only_atol_excuses_noise_around_zero():
    noise, zeros = torch.full((4, 4), 1e-6), torch.zeros(4, 4)
    assert_close(noise, zeros, atol=2e-6)
    with pytest.raises(AssertionError, match="RMS error"):
        assert_close(noise, zeros)


def test_scalars():
    assert_close(torch.tensor(2.0), torch.tensor(2.0, dtype=torch.float64))
    with pytest.raises(AssertionError, match="RMS error"):
        assert_close(torch.tensor(2.1), torch.tensor(2.0, dtype=torch.float64))
