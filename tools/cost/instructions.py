"""What each instruction costs, and the totals for a part of a kernel."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from tools import xe2
from tools.cost import hardware
from tools.cost.hardware import MessageRate

BRANCHES = ("jmpi", "goto", "join")


@dataclass
class Tally:
    """Totals over some threads' runs of some instructions."""

    instructions: float = 0
    cycles: Counter[str] = field(default_factory=Counter)  # of the vector engines, by pipe
    messages: Counter[str] = field(default_factory=Counter)  # by kind
    barriers: float = 0
    shared_messages: float = 0  # the loads and stores of shared memory
    # The cycles of the load/store unit, and shared memory's part of the likely ones.
    best_message_cycles: float = 0
    likely_message_cycles: float = 0
    likely_shared_cycles: float = 0


def pipe(instruction: xe2.Instruction, family: str) -> tuple[str, float]:
    """Returns the pipe that runs an instruction, and its cycles there, by the rules of IGC's scheduler."""
    opcode, types = instruction.opcode, instruction.types
    if opcode in ("sync", "nop"):
        return "sync", 0
    if instruction.message:
        return "send", 1
    if opcode == "dpas":
        rows = int(instruction.function.partition("x")[2])
        return "dpas", hardware.DPAS_CYCLES[family] * rows / 8
    if opcode in BRANCHES:
        return "branch", 1
    passes = max(instruction.size // hardware.PIPE_LANES, 1)
    if opcode == "math":
        return "math", hardware.MATH_CYCLES * passes
    result = types[1] if instruction.operands[0].startswith("null") else types[0]
    if all(each in ("hf", "w", "uw") for each in types):
        passes = 1
    elif result in ("q", "uq", "df"):
        passes = max(2 * instruction.size // hardware.PIPE_LANES, 1)
    return "long" if result == "df" else "float" if result in ("hf", "bf", "f") else "int", passes


def tally(kernel: xe2.Kernel, family: str, indices: Iterable[int], runs: np.ndarray, accesses: np.ndarray) -> Tally:
    """Adds up the instructions at `indices`.

    Each ran `runs` times. `accesses` counts the cache lines that it touched, or its rounds of shared memory's banks.
    """
    total = Tally()
    for index in indices:
        instruction, count = kernel.code[index], float(runs[index])
        if not count:
            continue
        name, cycles = pipe(instruction, family)
        total.instructions += count
        total.cycles[name] += count * cycles
        if instruction.message:
            _add_message(total, instruction.message, count, float(accesses[index]))
    return total


def _add_message(total: Tally, message: xe2.Message, count: float, accesses: float) -> None:
    total.messages[f"spill.{message.operation}" if message.space == "spill" else message.name] += count
    if message.operation == "barrier":
        total.barriers += count
    if message.operation in ("barrier", "fence", "end"):
        return
    registers = count * (message.data_registers + message.result_registers)
    # A 2D block costs what it moves, even where its rows are half a line each. Otherwise the speeds that have been
    # published for attention would be impossible. A prefetch moves no register, and costs its lines.
    lines = registers if "block2d" in message.operation and registers else max(registers, accesses)

    def cycles(rate: MessageRate) -> float:
        return max(count * rate.cycles, lines / rate.lines)

    total.best_message_cycles += cycles(hardware.BEST_RATE)
    total.likely_message_cycles += cycles(hardware.LIKELY_RATE)
    if message.space == "shared":
        total.shared_messages += count
        total.likely_shared_cycles += cycles(hardware.LIKELY_RATE)
