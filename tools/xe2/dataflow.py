"""Finds the instructions that a kernel's branches and addresses depend on, so that counting can skip the others.

It is a backward slice over the bytes of the registers. Shared memory and spill memory each count as one variable. The
slice does not follow a value that a kernel stores to global memory and loads again, except through atomics.
"""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from tools.xe2 import registers
from tools.xe2.datatypes import STORAGE
from tools.xe2.kernel import Kernel
from tools.xe2.listing import Instruction, Message
from tools.xe2.registers import REGISTER_BYTES

# A set of places is an integer. It has a bit for each of the two memories, each bit of a flag, and each register byte.
_MEMORIES = {"shared": 1 << 0, "spill": 1 << 1}
_STARTS = {"f": 64, "cr": 192, "a": 256, "acc": 320, "r": 1024}
_ALL_GENERAL = (1 << 256 * REGISTER_BYTES) - 1 << _STARTS["r"]


@dataclass
class _Effects:
    reads: int = 0  # What its results depend on, besides `steers`.
    steers: int = 0  # What decides its lanes and its addresses.
    writes: int = 0
    replaces: int = 0  # What it writes for every lane that reaches it.


@functools.lru_cache(maxsize=8)
def needed(kernel: Kernel, for_addresses: bool) -> frozenset[int]:
    """Returns the instructions that decide the threads' paths, and also those that decide addresses if asked."""
    effects = [_effects(instruction) for instruction in kernel.code]
    successors = [_successors(kernel, at) for at in range(len(kernel.code))]
    divergent = _divergent(kernel)
    found = {at for at, instruction in enumerate(kernel.code) if _always_runs(instruction)}
    # Before each instruction, the places whose values matter: to masked instructions, and to unmasked ones. The second
    # kind also see what a disabled lane has kept.
    live = [(0, 0)] * (len(kernel.code) + 1)
    changed = True
    while changed:
        changed = False
        for at in reversed(range(len(kernel.code))):
            instruction, effect = kernel.code[at], effects[at]
            to_masked = to_unmasked = used = 0
            for successor in successors[at]:
                to_masked |= live[successor][0]
                to_unmasked |= live[successor][1]
            if (to_masked | to_unmasked) & effect.writes:
                found.add(at)
                to_masked &= ~effect.replaces
                if instruction.unmasked or at not in divergent:
                    to_unmasked &= ~effect.replaces
            if at in found:
                used = effect.reads | effect.steers
            elif for_addresses and instruction.message:
                used = effect.steers
            before = (to_masked, to_unmasked | used) if instruction.unmasked else (to_masked | used, to_unmasked)
            if before != live[at]:
                live[at], changed = before, True
    return frozenset(found)


def _always_runs(instruction: Instruction) -> bool:
    if message := instruction.message:
        return not message.operation.startswith(("load", "store"))
    return instruction.is_control_flow or "".join(instruction.operands[:1]).startswith("cr")


def _successors(kernel: Kernel, at: int) -> list[int]:
    """Returns where a thread or one of its lanes may go next. A lane that a `goto` disables skips to its target."""
    instruction = kernel.code[at]
    if instruction.message and instruction.message.operation == "end":
        return []
    return [at + 1, *(kernel.labels[label] for label in instruction.operands if label in kernel.labels)]


def _divergent(kernel: Kernel) -> set[int]:
    """Returns the instructions at which a `goto` may have disabled some lanes."""
    inside: set[int] = set()
    for at, instruction in enumerate(kernel.code):
        if instruction.opcode == "goto":
            target = kernel.labels[instruction.operands[-1]]
            inside.update(range(min(at, target), max(at, target)))
    return inside


def _effects(instruction: Instruction) -> _Effects:
    if instruction.message:
        effects = _of_message(instruction, instruction.message)
    elif instruction.opcode == "dpas":
        effects = _of_dpas(instruction)
    elif instruction.is_control_flow or not instruction.operands:
        effects = _Effects()
    else:
        effects = _of_arithmetic(instruction)
    if instruction.predicate:
        effects.steers |= _flag(instruction.predicate.lstrip("~"), instruction)
        if instruction.opcode != "sel":
            effects.replaces = 0
    return effects


def _of_arithmetic(instruction: Instruction) -> _Effects:
    destination, *sources = (_operand(text, instruction.size) for text in instruction.operands)
    effects = _Effects(reads=functools.reduce(int.__or__, sources, 0), writes=destination)
    if instruction.condition and instruction.opcode not in ("sel", "csel"):
        effects.writes |= _flag(instruction.flag, instruction)
    if instruction.opcode in ("macl", "mach", "addc", "subb"):
        accumulator = _span(_STARTS["acc"], 4 * instruction.size)
        effects.writes |= accumulator
        if instruction.opcode in ("macl", "mach"):
            effects.reads |= accumulator
    if "[" in instruction.operands[0]:
        effects.steers = _span(_STARTS["a"], REGISTER_BYTES)
    else:
        effects.replaces = effects.writes
    return effects


def _of_dpas(instruction: Instruction) -> _Effects:
    rows = int(instruction.function.partition("x")[2])
    (d, c, b, a), d_type = instruction.operands, instruction.types[0]
    result = _general(d, rows * 16 * STORAGE[d_type].itemsize)
    reads = _general(c, rows * REGISTER_BYTES) | _general(b, 8 * REGISTER_BYTES) | _general(a, (rows + 1) * 32)
    return _Effects(reads=reads, writes=result, replaces=result)


def _of_message(instruction: Instruction, message: Message) -> _Effects:
    result, addresses, data = instruction.operands[:3]
    if message.operation == "barrier":
        return _Effects(steers=_general(addresses, 2) << 10)  # The numbers of producers and consumers.
    if not message.space:
        return _Effects()
    is_block = message.operation.endswith("block2d")
    effects = _Effects(
        reads=_general(data, message.data_registers * REGISTER_BYTES),
        steers=_general(addresses, 32 if is_block else instruction.size * message.address_bytes),
        writes=_general(result, message.result_registers * REGISTER_BYTES),
    )
    elements = message.vector if message.transposed else instruction.size
    filled = elements * max(message.element_bytes, 4)
    effects.replaces = effects.writes if is_block or filled >= REGISTER_BYTES else _general(result, filled)
    if not message.operation.startswith("store"):
        effects.reads |= _MEMORIES.get(message.space, 0)
    if not message.operation.startswith("load"):
        effects.writes |= _MEMORIES.get(message.space, 0)
    return effects


@functools.lru_cache(maxsize=1 << 14)
def _operand(text: str, size: int) -> int:
    if "<" not in text:
        return 0
    if "[" in text:
        return _ALL_GENERAL | _span(_STARTS["a"], REGISTER_BYTES)
    file, number, offsets, itemsize = registers.direct_operand(text, size)
    if file == "f":
        return _span(_STARTS["f"] + 32 * number + 8 * offsets[0], 8 * itemsize)
    return _spans(offsets, itemsize) << _STARTS[file] + number * REGISTER_BYTES if file in _STARTS else 0


def _flag(name: str, instruction: Instruction) -> int:
    return _span(_STARTS["f"] + 32 * int(name[1]) + 16 * int(name[3]) + instruction.first_lane, instruction.size)


def _general(text: str, size: int) -> int:
    """Returns the first `size` bytes from the start of an operand's register, or none if the operand is null."""
    register = re.match(r"r(\d+)", text)
    return _span(_STARTS["r"] + int(register[1]) * REGISTER_BYTES, size) if register else 0


def _span(start: int, size: int) -> int:
    return (1 << size) - 1 << start


def _spans(starts: Iterable[int], size: int) -> int:
    return sum(_span(start, size) for start in set(starts))
