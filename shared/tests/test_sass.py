"""The check for descriptors that only some paths set."""

import pytest

from kernel_shared.sass import matmuls_with_unset_descriptors, sums_of_unwritten_registers

SET = ["UMOV UR6, URZ", "UIADD3.X UR5, UR6, 0x40000040, URZ, UP0, !UPT"]
SKIP = "@P0 BRA 0x60"
LOOP = ["NOP", "NOP", "@P1 BRA 0x30"]
MATMUL = "HGMMA.64x64x16.F32 R24, gdesc[UR4], R24"


def listing(*instructions):
    return "\n".join(f"  /*{16 * index:04x}*/  {text} ;" for index, text in enumerate([*instructions, "EXIT"]))


def test_a_descriptor_set_inside_a_guard_is_found():
    assert matmuls_with_unset_descriptors(listing(SKIP, *SET, *LOOP, MATMUL)) == [0x60]


def test_a_descriptor_set_before_the_guard_is_accepted():
    assert matmuls_with_unset_descriptors(listing(*SET, SKIP, *LOOP, MATMUL)) == []


@pytest.mark.parametrize(("restore", "expected"), [("R2UR UR5, R9", []), ("R2UR UR5, R8", [0x60])])
def test_a_descriptor_is_followed_through_a_spill(restore, expected):
    spill = ["MOV R9, UR5", "UMOV UR5, 0x1", restore]
    assert matmuls_with_unset_descriptors(listing(*SET, SKIP, *spill, MATMUL)) == expected


@pytest.mark.parametrize("half", [0, 1])
def test_a_descriptor_is_followed_through_a_pair_of_stack_slots(half):
    spill = ["STL.64 [R1+0x10], R8", "LDL.LU.64 R2, [R1+0x10]", f"R2UR UR5, R{2 + half}"]
    assert matmuls_with_unset_descriptors(listing(*SET, f"MOV R{8 + half}, UR5", "@P0 BRA 0x70", *spill, MATMUL)) == []


@pytest.mark.parametrize(("between", "expected"), [("SHF.L.U64.HI R8, R2, 0x2, R3", []), ("LDG.E.64 R8, [R2]", [0x60])])
def test_only_an_instruction_with_a_wide_result_overwrites_the_next_register(between, expected):
    spill = ["MOV R9, UR5", between, "R2UR UR5, R9"]
    assert matmuls_with_unset_descriptors(listing(*SET, SKIP, *spill, MATMUL)) == expected


def test_a_partition_behind_a_jump_table_is_checked():
    code = listing("BRX R6 -0x10", SKIP, *SET, "NOP", "NOP", MATMUL)
    assert matmuls_with_unset_descriptors(code) == [0x60]


def test_a_descriptor_from_a_register_that_nothing_wrote():
    def listing(first):
        lines = [first, "UIADD3 UR4, UP0, UR5, 0x2, URZ", "HGMMA.64x64x16.F32.BF16 R24, R8, gdesc[UR4], R24"]
        return "\n".join(f"/*{16 * index:04x}*/ {line} ;" for index, line in enumerate(lines))

    assert sums_of_unwritten_registers(listing("UMOV UR4, 0x400")) == [0x10]
    assert sums_of_unwritten_registers(listing("UMOV UR5, 0x400")) == []
    assert sums_of_unwritten_registers(listing("ULDC.64 UR4, c[0x0][0x208]")) == []
