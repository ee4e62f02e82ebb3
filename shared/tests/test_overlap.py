"""The overlap tests, against a list of every byte that a view touches."""

import itertools
import random

import pytest
import torch

from kernel_shared.copied.overlap import is_same_view, may_overlap, repeats_elements


def touched_bytes(view):
    starts = (
        view.data_ptr() + view.itemsize * sum(i * stride for i, stride in zip(index, view.stride(), strict=True))
        for index in itertools.product(*map(range, view.shape))
    )
    return {start + byte for start in starts for byte in range(view.itemsize)}


def random_view(memory, rng):
    rank = rng.randint(0, 3)
    shape = rng.choices([0, 1, 2, 3, 4], weights=[1, 4, 8, 8, 8], k=rank)
    strides = rng.choices([0, 1, 1, 2, 3, 4, 8, 12, 16, 24, 32], k=rank)
    dtype = rng.choice([torch.uint8, torch.float16, torch.float32])
    return memory.view(dtype).as_strided(shape, strides, rng.randrange(24))


@pytest.mark.parametrize("seed", range(4))
def test_views_that_share_a_byte_are_never_called_separate(seed):
    rng, memory = random.Random(seed), torch.zeros(2048, dtype=torch.uint8)
    shared = interleaved_and_proved_separate = 0
    for _ in range(3000):
        a, b = random_view(memory, rng), random_view(memory, rng)
        bytes_a, bytes_b = touched_bytes(a), touched_bytes(b)
        if bytes_a & bytes_b:
            shared += 1
            assert may_overlap(a, b), [(x.dtype, x.shape, x.stride(), x.storage_offset()) for x in (a, b)]
        elif bytes_a and bytes_b and min(bytes_a) < max(bytes_b) and min(bytes_b) < max(bytes_a):
            interleaved_and_proved_separate += not may_overlap(a, b)
        else:
            assert not may_overlap(a, b)
    # The draws must reach both hard cases for the test to mean anything.
    assert min(shared, interleaved_and_proved_separate) > 100


def test_slices_of_a_fused_projection_are_separate():
    fused = torch.zeros(2, 5, 8, 16)
    for a, b in itertools.permutations(fused.split([4, 2, 2], dim=2), 2):
        assert not may_overlap(a, b)
    assert may_overlap(fused[:, :, :5], fused[:, :, 4:])


def test_same_view():
    square = torch.zeros(4, 4)
    assert is_same_view(square, square[:])
    assert not is_same_view(square, square.T)
    assert not is_same_view(square, square[:3])
    assert not is_same_view(square[:3], square[1:])


@pytest.mark.parametrize(("shape", "repeats"), [((3, 4), True), ((1, 4), False), ((3, 0, 4), False)])
def test_repeated_elements(shape, repeats):
    assert repeats_elements(torch.zeros(4).expand(shape)) is repeats
