"""Gathers, scatters and atomics: the messages with an address for each lane (vISA, instructions/LSC_UNTYPED.md).

A lane may move a vector of elements. Element v of all lanes then fills registers of its own, after element v - 1. A
*transposed* message has one lane, whose vector fills registers from their start.
"""

import functools
import re
from collections.abc import Callable

import numpy as np

from tools.xe2.errors import Fault, Unsupported
from tools.xe2.flow import Flow, Step
from tools.xe2.listing import Instruction, Message
from tools.xe2.memory import active
from tools.xe2.port import Port
from tools.xe2.registers import REGISTER_BYTES, Mask, Reader, Registers

# IGC sets this bit in some pointers to shared memory, so that address 0 is not null, and the hardware ignores it. It is
# VALID_LOCAL_HIGH_BITS in IGC's source.
_SHARED_TAG = 0x10000000

# For each atomic: the kind of its elements, its number of operands, and the new value given the old and the operands.
_ATOMICS: dict[str, tuple[str, int, Callable[..., np.ndarray]]] = {
    "atomic_load": ("u", 0, lambda old: old),
    "atomic_iinc": ("u", 0, lambda old: old + 1),
    "atomic_idec": ("u", 0, lambda old: old - 1),
    "atomic_store": ("u", 1, lambda old, new: new),
    "atomic_iadd": ("u", 1, np.add),
    "atomic_isub": ("u", 1, np.subtract),
    "atomic_smin": ("i", 1, np.minimum),
    "atomic_smax": ("i", 1, np.maximum),
    "atomic_umin": ("u", 1, np.minimum),
    "atomic_umax": ("u", 1, np.maximum),
    "atomic_and": ("u", 1, np.bitwise_and),
    "atomic_or": ("u", 1, np.bitwise_or),
    "atomic_xor": ("u", 1, np.bitwise_xor),
    "atomic_icas": ("u", 2, lambda old, expected, new: np.where(old == expected, new, old)),
    "atomic_fadd": ("f", 1, np.add),
    "atomic_fsub": ("f", 1, np.subtract),
    "atomic_fmin": ("f", 1, np.fmin),
    "atomic_fmax": ("f", 1, np.fmax),
}


def operand_block(text: str, count: int, stated: int, registers: Registers) -> np.ndarray:
    """Returns the `count` registers that start at an operand of a `send`, which says that it has `stated`."""
    first = re.fullmatch(r"r(\d+)(?::\d+)?", text)
    if not first:
        raise Unsupported(f"unknown operand {text}")
    if count > stated:
        raise Fault(f"the message needs {count} registers at {text}, but has {stated}")
    return registers.block(int(first[1]), count)


def bind(instruction: Instruction, message: Message, registers: Registers, flow: Flow, port: Port) -> Step:
    if message.vnni or len(message.offsets) > 1 or (message.transposed and instruction.size > 1):
        raise Unsupported("unknown layout of a message")
    if message.widened != (message.element_bytes < 4) or (message.widened and message.vector > 1):
        raise Unsupported("unknown size of a message's elements")
    if message.address_bytes != (8 if message.space == "global" else 4):
        raise Unsupported("unknown size of a message's addresses")
    if port.only_counts and message.operation in ("load", "store"):
        access = functools.partial(port.count, size=message.element_bytes * message.vector)
    elif message.operation == "load":
        access = _load(instruction, message, registers, port)
    elif message.operation == "store" and message.space != "payload":
        access = _store(instruction, message, registers, port)
    elif message.operation in _ATOMICS and message.vector == 1 and not message.transposed:
        access = _atomic(instruction, message, registers, port)
    else:
        raise Unsupported("unknown message")
    read_addresses, enabled = _addresses(instruction, message, registers), flow.enabled(instruction)

    def step() -> None:
        mask = enabled()
        if mask is None:
            access(read_addresses(), None)
        elif count := np.count_nonzero(mask):
            access(read_addresses(), None if count == mask.size else mask.reshape(registers.threads, -1))

    return step


class _LaneData:
    """The registers that hold a vector for each lane of a message."""

    def __init__(
        self, text: str, stated: int, lanes: int, cell_bytes: int, vector: int, transposed: bool, registers: Registers
    ) -> None:
        self._threads, self._lane_bytes, self._dtype = registers.threads, cell_bytes * vector, f"u{cell_bytes}"
        cells = vector if transposed else lanes
        cells_each = min(cells, REGISTER_BYTES // cell_bytes)
        runs, registers_each = (1 if transposed else vector), cells // cells_each
        block = operand_block(text, runs * registers_each, stated, registers).view(self._dtype)[:, :, :cells_each]
        block = block.reshape(runs, registers_each, self._threads, cells_each)
        # The first three dimensions of the view are the thread and two for the lane.
        self._view = block.transpose(2, 0, 1, 3)[:, None] if transposed else block.transpose(2, 1, 3, 0)

    def read(self, mask: Mask) -> np.ndarray:
        """Returns [enabled lane, bytes]."""
        cells = self._view if mask is None else self._view[mask.reshape(self._view.shape[:3])]
        return np.ascontiguousarray(cells).view("u1").reshape(-1, self._lane_bytes)

    def write(self, data: np.ndarray, mask: Mask) -> None:
        """Takes [enabled lane, bytes]. An element of 8 or 16 bits is extended with zeros."""
        cells = data.view(self._dtype if data.shape[1] == self._lane_bytes else f"u{data.shape[1]}")
        if mask is None:
            self._view[...] = cells.reshape(self._view.shape)
        else:
            self._view[mask.reshape(self._view.shape[:3])] = cells.reshape(-1, *self._view.shape[3:])


def _data(text: str, stated: int, instruction: Instruction, message: Message, registers: Registers) -> _LaneData:
    cell_bytes = max(message.element_bytes, 4)
    return _LaneData(text, stated, instruction.size, cell_bytes, message.vector, message.transposed, registers)


def _addresses(instruction: Instruction, message: Message, registers: Registers) -> Reader:
    """Returns a function that gives the address of each lane, as [thread, lane]."""
    each = min(instruction.size, REGISTER_BYTES // message.address_bytes)
    block = operand_block(instruction.operands[1], instruction.size // each, message.address_registers, registers)
    dtype = np.dtype("i8" if message.address_bytes == 8 else "u4")
    view = block.view(dtype)[:, :, :each].swapaxes(0, 1)
    offset = np.array(sum(message.offsets)).astype(dtype)  # A 32-bit address wraps around.
    significant = ~dtype.type(_SHARED_TAG if message.space == "shared" else 0)
    return lambda: ((view + offset) & significant).astype("i8", order="C", copy=False).reshape(registers.threads, -1)


def _alignment(message: Message) -> int:
    """A vector's address must be a multiple of its element's size.

    One element of up to 32 bits may lie anywhere. IGC relies on that: `needsDWordSplit` in its VectorPreProcess.cpp
    splits a vector that is not aligned into such accesses.
    """
    single = message.vector == 1 and not message.transposed and message.element_bytes <= 4
    return 1 if single else message.element_bytes


def _load(instruction: Instruction, message: Message, registers: Registers, port: Port) -> Callable:
    size, alignment = message.element_bytes * message.vector, _alignment(message)
    result = _data(instruction.operands[0], message.result_registers, instruction, message, registers)
    return lambda addresses, mask: result.write(port.load(addresses, mask, size, alignment), mask)


def _store(instruction: Instruction, message: Message, registers: Registers, port: Port) -> Callable:
    size, alignment = message.element_bytes * message.vector, _alignment(message)
    data = _data(instruction.operands[2], message.data_registers, instruction, message, registers)
    return lambda addresses, mask: port.store(addresses, mask, data.read(mask)[:, :size], alignment)


def _atomic(instruction: Instruction, message: Message, registers: Registers, port: Port) -> Callable:
    """Lanes that share an address take effect in the order of their threads and lanes."""
    kind, count, function = _ATOMICS[message.operation]
    size, cell_bytes = message.element_bytes, max(message.element_bytes, 4)
    dtype = np.dtype(f"{kind}{size}")
    given = result = None
    if count:  # The operands lie as the elements of a vector do.
        text = instruction.operands[2]
        given = _LaneData(text, message.data_registers, instruction.size, cell_bytes, count, False, registers)
    if message.result_registers:
        result = _data(instruction.operands[0], message.result_registers, instruction, message, registers)

    def access(addresses: np.ndarray, mask: Mask) -> None:
        port.count(addresses, mask, size)
        lanes = active(np.arange(addresses.size).reshape(addresses.shape), mask)
        operands = given.read(mask).view(dtype)[:, :: cell_bytes // size] if given else np.empty((len(lanes), 0), dtype)
        before = np.empty(len(lanes), dtype)
        waiting = np.arange(len(lanes))
        while waiting.size:  # Each round serves the first waiting lane at each address.
            first = np.sort(np.unique(addresses.ravel()[lanes[waiting]], return_index=True)[1])
            served, waiting = waiting[first], np.delete(waiting, first)
            this_round = np.zeros(addresses.shape, bool)
            this_round.ravel()[lanes[served]] = True
            before[served] = port.memory.read(addresses, this_round, size, size).view(dtype)[:, 0]
            after = function(before[served], *operands[served].T)
            port.memory.write(addresses, this_round, np.ascontiguousarray(after).view("u1").reshape(-1, size), size)
        if result:
            result.write(before.view("u1").reshape(-1, size), mask)

    return access
