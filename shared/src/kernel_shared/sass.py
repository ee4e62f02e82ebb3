"""Finds two faults of ptxas 12.8 in compiled Hopper code.

It may compute a matmul's shared-memory descriptor inside one loop's guard, and use it in a later loop too. When the
first loop is skipped, the matmul silently reads the wrong memory. The upper half of a descriptor is a constant, so the
fault shows as a register that holds that constant on some paths to the matmul and not on others.

For a tile with rows of under 128 bytes, it may also compute a descriptor from registers that nothing has written.
"""

import re
from typing import NamedTuple, TypeAlias

_Values: TypeAlias = frozenset[int | None]
"""What a register may hold. `None` stands for anything."""
_State: TypeAlias = dict[str, _Values]

_UNKNOWN: _Values = frozenset([None])
_COPIES = ("UMOV", "MOV", "R2UR", "LDL", "LDL.LU")
_JUMPS = ("BRA", "BRX", "EXIT")


class _Instruction(NamedTuple):
    address: int
    guarded: bool
    name: str
    operands: list[str]

    @property
    def never_falls_through(self) -> bool:
        return self.name.startswith(_JUMPS) and not self.guarded and len(self.operands) == 1

    @property
    def writes_pair(self) -> bool:
        """A shift of 64 bits gives only one half."""
        return ("64" in self.name or "WIDE" in self.name) and "SHF" not in self.name


def _matmul_code(listing: str) -> list[_Instruction]:
    """The instructions in the output of `cuobjdump -sass`, or none unless there is a Hopper matmul among them."""
    found = re.findall(r"/\*([0-9a-f]{4,6})\*/\s+(@\S+ )?([\w.]+)(.*?);", listing) if "GMMA" in listing else []
    return [
        _Instruction(int(address, 16), bool(guard), name, operands.replace(".reuse", "").strip().split(", "))
        for address, guard, name, operands in found
    ]


def sums_of_unwritten_registers(listing: str) -> list[int]:
    """The addresses of the additions that read a uniform register which no instruction above them names."""
    named: set[str] = set()
    faulty = []
    for instruction in _matmul_code(listing):
        registers = re.findall(r"UR\d+", " ".join(instruction.operands))
        if instruction.name.startswith("UIADD3") and not named.issuperset(registers[1:]):
            faulty.append(instruction.address)
        named.update(registers, map(_next, registers) if instruction.writes_pair else ())
    return faulty


def matmuls_with_unset_descriptors(listing: str) -> list[int]:
    """The addresses of the faulty matmuls."""
    code = _matmul_code(listing)
    faulty = []
    for index, state in _states_before(code).items():
        if "GMMA" in code[index].name:
            first = int(re.findall(r"gdesc\[UR(\d+)\]", " ".join(code[index].operands))[0])
            upper_halves = (first + 1, first + 3) if code[index].operands[1].startswith("gdesc") else (first + 3,)
            if any(len(state.get(f"UR{number}", _UNKNOWN)) > 1 for number in upper_halves):
                faulty.append(code[index].address)
    return sorted(faulty)


def _states_before(code: list[_Instruction]) -> dict[int, _State]:
    index_at = {instruction.address: index for index, instruction in enumerate(code)}
    states: dict[int, _State] = {}
    # A warp-specialised kernel reaches its partitions only through a jump table, so each needs a start of its own.
    for start in range(len(code)):
        if start in states:
            continue
        states[start], pending = {}, [start]
        while pending:
            index = pending.pop()
            instruction, after = code[index], _execute(code[index], states[index])
            successors = [] if instruction.never_falls_through or index + 1 == len(code) else [index + 1]
            if instruction.name.startswith("BRA"):
                successors.append(index_at[int(instruction.operands[-1], 16)])
            for successor in successors:
                joined = _join(states[successor], after) if successor in states else after
                if joined != states.get(successor):
                    states[successor] = joined
                    pending.append(successor)
    return states


def _join(first: _State, second: _State) -> _State:
    return {name: first.get(name, _UNKNOWN) | second.get(name, _UNKNOWN) for name in first.keys() | second.keys()}


def _execute(instruction: _Instruction, state: _State) -> _State:
    name, operands = instruction.name, instruction.operands
    # Predicates, such as carries, do not matter here.
    target, *sources = [operand for operand in operands if not re.fullmatch(r"!?U?P\w", operand)] or [""]
    if not re.fullmatch(r"U?R\d+", target) and not name.startswith("STL"):
        return state
    written = {target: _UNKNOWN}
    if name in (*_COPIES, "STL") or (name in ("IMAD.U32", "IMAD.MOV.U32") and sources[:2] == ["RZ", "RZ"]):
        written[target] = _values(sources[-1], state)
    elif name == "UIADD3.X":
        sums: _Values = frozenset([0])
        for source in sources:
            sums = frozenset(None if a is None or b is None else a + b for a in sums for b in _values(source, state))
        written[target] = sums if len(sums) <= 2 else _UNKNOWN
    elif name in ("STL.64", "LDL.64", "LDL.LU.64", "UIADD3.64"):
        written[_next(target)] = _values(_next(sources[0]), state)
        if name != "UIADD3.64":
            written[target] = _values(sources[0], state)
    elif instruction.writes_pair:
        written[_next(target)] = _UNKNOWN
    after = {key: values for key, values in (state | written).items() if values != _UNKNOWN}
    return _join(state, after) if instruction.guarded else after


def _values(operand: str, state: _State) -> _Values:
    if operand == "URZ":
        return frozenset([0])
    return frozenset([int(operand, 16)]) if re.fullmatch(r"0x\w+", operand) else state.get(operand, _UNKNOWN)


def _next(place: str) -> str:
    """The upper half of a pair of registers, or of stack slots."""
    if slot := re.fullmatch(r"\[R1(?:\+(0x\w+))?\]", place):
        return f"[R1+{int(slot[1] or '0', 16) + 4:#x}]"
    return re.sub(r"\d+$", lambda number: str(int(number[0]) + 1), place)
