"""Seeded random choices for the property tests."""

import random
from typing import TypeVar

import torch

T = TypeVar("T")

FORMS = 20
"""Seeds this far apart make the same `form` choices, so hundreds of cases need few compiles."""


class Draws:
    def __init__(self, seed: int) -> None:
        self._forms, self._values = random.Random(f"form {seed % FORMS}"), random.Random(seed)
        self.form_number = seed % FORMS
        torch.manual_seed(seed)

    def form(self, *choices: T) -> T:
        """Choose something that a kernel is compiled for. How often this is called must depend on forms alone."""
        return self._forms.choice(choices)

    def choice(self, *choices: T) -> T:
        return self._values.choice(choices)

    def integer(self, least: int, most: int) -> int:
        """Half of the time, it is at one end of the range or next to a multiple of 64, where tiles end."""
        value = self._values.randint(least, most)
        edge = self.choice(least, most, *(round(value / 64) * 64 + step for step in (-1, 0, 1)))
        return self.choice(value, min(max(edge, least), most))

    def relaid(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        """Copies in layouts chosen by form. Any gaps hold NaN, or the largest integer, under the pytest plugin."""
        layouts = ("contiguous", "contiguous", "swapped", "sliced", "misaligned", "reversed")
        shared = self.form(*layouts)
        return [_relaid(tensor, self.form(shared, shared, shared, self.form(*layouts))) for tensor in tensors]


def _relaid(tensor: torch.Tensor, layout: str) -> torch.Tensor:
    order = list(range(tensor.ndim))
    if layout == "swapped" and tensor.ndim >= 3:
        order[-3], order[-2] = order[-2], order[-3]
    elif layout == "reversed":
        order.reverse()
    *leading, last = (tensor.shape[axis] for axis in order)
    margin = {"sliced": 16, "misaligned": 1}.get(layout, 0)
    # Nothing follows the last element, so that a memory checker sees a read past it.
    return tensor.new_empty((*leading, margin + last))[..., margin:].permute(order).copy_(tensor)
