"""Each check takes a good value, and refuses a bad one by naming the argument, the expectation and what came."""

import re
from functools import partial

import pytest
import torch

from kernel_shared.copied.arguments import INDICES, check_flag, check_int, check_number, check_shape, check_tensor

ONES = torch.ones(2, 3)
index_check = partial(check_tensor, dtypes=INDICES)
device_check = partial(check_tensor, device=ONES.device)
shape_check = partial(check_shape, axes="B, T", expected=(None, 3))
count_check = partial(check_int, minimum=1)


@pytest.mark.parametrize(
    ("check", "good", "bad", "error", "message"),
    [
        (check_tensor, ONES, [1.0], TypeError, "be a tensor, got list"),
        (index_check, ONES.int(), ONES, TypeError, "have dtype torch.int32 or torch.int64, got torch.float32"),
        (device_check, ONES, ONES.to("meta"), ValueError, "be on cpu like the other tensors, got meta"),
        (shape_check, ONES, ONES.T, ValueError, "have shape [B, T] = [*, 3], got [3, 2]"),
        (shape_check, ONES[:0], ONES[0], ValueError, "have shape [B, T] = [*, 3], got [3]"),
        (shape_check, ONES, ONES[..., None], ValueError, "have shape [B, T] = [*, 3], got [2, 3, 1]"),
        (count_check, 1, 0, ValueError, "be at least 1, got 0"),
        (count_check, 2, 2.0, TypeError, "be an int, got float"),
        (count_check, 1, True, TypeError, "be an int, got bool"),
        (check_number, 0.5, torch.tensor(0.5), TypeError, "be a Python number, got Tensor"),
        (check_number, 1, True, TypeError, "be a Python number, got bool"),
        (check_flag, False, 0, TypeError, "be a bool, got int"),
    ],
)
def test_checks(check, good, bad, error, message):
    check("thing", good)
    with pytest.raises(error, match=f"^thing must {re.escape(message)}$"):
        check("thing", bad)
