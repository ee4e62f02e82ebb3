"""The check for barriers that no partition uses."""

from kernel_shared.barriers import unused_barriers

ALLOCATIONS = """
    %0 = ttg.local_alloc : () -> !ttg.memdesc<2x1xi64, #shared1, #smem, mutable> loc(#loc)
    %6 = ttg.local_alloc : () -> !ttg.memdesc<2x64x64xf16, #shared2, #smem, mutable> loc(#loc)
    %barriers_1 = ttg.local_alloc : () -> !ttg.memdesc<4x1xi64, #shared1, #smem, mutable> loc(#loc)
"""


def test_only_barriers_that_are_not_handed_over_are_found():
    assert unused_barriers(ALLOCATIONS + "ttg.warp_specialize(%barriers_12, %0) attributes") == ["%barriers_1"]
    assert unused_barriers(ALLOCATIONS + "ttg.warp_specialize(%barriers_1, %0) attributes") == []
    assert unused_barriers(ALLOCATIONS) == []
