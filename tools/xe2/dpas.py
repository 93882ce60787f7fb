"""The matrix instruction, D = C + A x B (vISA, instructions/DPAS.md).

`dpas.8xM` has the operands D, C, B and A. D and C are [M, 16], and each of the M rows of A has 32 bytes. B fills eight
registers: lane n of register i holds the 32 bits of column n that start at row i * (elements in 32 bits).

Floats are summed in float32. Intel does not publish the order of the sum, so the last bits may differ from a card's.
"""

import re
from collections.abc import Callable

import numpy as np

from tools.xe2 import datatypes
from tools.xe2.errors import Fault, Unsupported
from tools.xe2.flow import Flow, Step
from tools.xe2.listing import Instruction
from tools.xe2.registers import REGISTER_BYTES, Reader, Registers, assign

_COLUMNS = 16
_DEPTH = 8
_ROW_BYTES = 4 * _DEPTH
_ALL_FLOAT16 = np.arange(1 << 16, dtype="u2").view("f2").astype("f4")  # A look-up is faster than NumPy's conversion.


def _as_float32(values: np.ndarray) -> np.ndarray:
    return values.astype("f4")


# For each type of A and B: its storage, and its conversion to float32. That holds a sum of 32 int8 products exactly.
_FACTORS: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    "hf": ("u2", _ALL_FLOAT16.take),
    "bf": ("u2", datatypes.from_bfloat16),
    "tf32": ("u4", lambda bits: (bits & 0xFFFFE000).view("f4")),
    "b": ("i1", _as_float32),
    "ub": ("u1", _as_float32),
}


def bind(instruction: Instruction, registers: Registers, flow: Flow) -> Step:
    shape = re.fullmatch(r"8x([1-8])", instruction.function)
    modified = instruction.predicate or instruction.condition or instruction.saturate
    if not shape or instruction.size != _COLUMNS or len(instruction.operands) != 4 or modified:
        raise Unsupported("unknown form of DPAS")
    _check_types(*instruction.types)
    rows, threads = int(shape[1]), registers.threads
    d_text, c_text, b_text, a_text = instruction.operands
    d_type, c_type, b_type, a_type = instruction.types
    read_a, read_b = _left(a_text, a_type, rows, registers), _right(b_text, b_type, registers)
    d = _accumulator(d_text, d_type, rows, registers)
    c = None if c_text.startswith("null") else _accumulator(c_text, c_type, rows, registers)
    enabled = flow.writable_lanes(instruction)

    def step() -> None:
        total = read_a() @ read_b()
        if d_type in datatypes.INTEGERS:
            total = total.astype("i4")
        if c is not None:
            addend = datatypes.from_bfloat16(c) if c_type == "bf" else c
            total = total + addend.reshape(total.shape)
        result = datatypes.to_bfloat16(total) if d_type == "bf" else total
        mask = enabled()
        assign(d, result.reshape(d.shape), None if mask is None else mask.reshape(threads, 1, 1, _COLUMNS))

    return step


def _check_types(d: str, c: str, b: str, a: str) -> None:
    if {a, b} <= {"b", "ub"}:
        accumulators = {"d", "ud"}
    elif a == b and a in _FACTORS:
        accumulators = {"f"} if a == "tf32" else {"f", a}
    else:
        accumulators = set()
    if not {d, c} <= accumulators:
        raise Unsupported("unknown combination of types for DPAS")


def _place(text: str) -> tuple[int, int]:
    """Returns an operand's register and its first element."""
    place = re.fullmatch(r"r(\d+)(?:\.(\d+))?:\w+", text)
    if not place:
        raise Unsupported(f"unknown operand {text}")
    return int(place[1]), int(place[2] or 0)


def _whole_registers(text: str, count: int, registers: Registers) -> np.ndarray:
    first, element = _place(text)
    if element:
        raise Fault(f"{text} must start a register")
    return registers.block(first, count)


def _accumulator(text: str, datatype: str, rows: int, registers: Registers) -> np.ndarray:
    """Returns a view of C or D as [thread, register, row within the register, column]."""
    dtype = datatypes.STORAGE[datatype]
    rows_each = min(REGISTER_BYTES // (_COLUMNS * dtype.itemsize), rows)
    if rows % rows_each:
        raise Unsupported("a 16-bit accumulator with an odd number of rows")
    block = _whole_registers(text, rows // rows_each, registers).view(dtype)[:, :, : rows_each * _COLUMNS]
    return block.reshape(-1, registers.threads, rows_each, _COLUMNS).swapaxes(0, 1)


def _left(text: str, datatype: str, rows: int, registers: Registers) -> Reader:
    storage, widen = _FACTORS[datatype]
    first, element = _place(text)
    start = element * np.dtype(storage).itemsize
    if start % _ROW_BYTES:
        raise Fault(f"{text} must be aligned to {_ROW_BYTES} bytes")
    stop = start + rows * _ROW_BYTES
    by_thread = registers.block(first, -(-stop // REGISTER_BYTES)).swapaxes(0, 1)
    threads = registers.threads
    return lambda: widen(by_thread.reshape(threads, -1)[:, start:stop].view(storage)).reshape(threads, rows, -1)


def _right(text: str, datatype: str, registers: Registers) -> Reader:
    storage, widen = _FACTORS[datatype]
    threads = registers.threads
    # Moving whole 32-bit words is fastest. It gives the transpose of B, which the matmul takes as it is.
    columns = _whole_registers(text, _DEPTH, registers).view("u4").transpose(1, 2, 0)
    return lambda: widen(np.ascontiguousarray(columns).view(storage)).reshape(threads, _COLUMNS, -1).swapaxes(1, 2)
