"""The registers of a batch of threads, and the operands that name regions of them (vISA, 5_operands.md).

The file is laid out as [register, thread, 64 bytes], so that one register of all threads is contiguous. An operand of n
lanes is an array of [thread, 2, n / 2]. Each half of a region lies in one register, so nearly every operand is a
strided view of the file, which is made once.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tools.xe2 import datatypes
from tools.xe2.errors import Fault, Unsupported

REGISTER_BYTES = 64
# What nothing has written holds this. It is NaN in every float type, and as an address it lies outside every buffer.
POISON = np.uint16(0x7FEF)
_ACCUMULATORS = 8
_FLAGS = 4  # Each has 32 bits.

_OPERAND = re.compile(
    r"(?P<sign>[-~]?)(?P<absolute>\(abs\))?"
    r"(?:r\[a0\.(?P<pointer>\d+)(?:,(?P<displacement>-?\d+))?\]|(?P<file>[a-z]+)(?P<number>\d*)(?:\.(?P<element>\d+))?)"
    r"<(?P<region>[\d;,]+)>:(?P<datatype>\w+)"
)

Reader = Callable[[], np.ndarray]
Mask = np.ndarray | None  # None stands for every lane of every thread.
Writer = Callable[[np.ndarray, Mask], None]


@dataclass(frozen=True)
class Source:
    read: Reader  # It gives the type's storage, before any modifier.
    datatype: str
    negated: bool = False
    inverted: bool = False
    absolute: bool = False
    constant: bool = False

    @property
    def modified(self) -> bool:
        return self.negated or self.inverted or self.absolute


def halves(size: int) -> tuple[int, int]:
    """Returns the last two dimensions of an operand with `size` lanes."""
    return (2, size // 2) if size > 1 else (1, 1)


def poisoned(*shape: int) -> np.ndarray:
    """Returns bytes that nothing has written. The last dimension must be even."""
    return np.full((*shape[:-1], shape[-1] // 2), POISON).view("u1")


def assign(target: np.ndarray, values: np.ndarray, mask: Mask) -> None:
    if mask is None:
        target[...] = values
    else:
        np.copyto(target, values, casting="unsafe", where=mask)


class Registers:
    def __init__(self, count: int, threads: int, simd: int) -> None:
        self.threads, self._simd = threads, simd
        # For each file, its first row and its number of registers.
        self._files = {"r": (0, count), "acc": (count, _ACCUMULATORS)}
        self._files |= {"a": (count + _ACCUMULATORS, 1), "cr": (count + _ACCUMULATORS + 1, 1)}
        self._rows = poisoned(count + _ACCUMULATORS + 2, threads, REGISTER_BYTES)
        self._flags = np.empty((threads, _FLAGS * 32), bool)
        self._sources: dict[tuple[str, int], Source] = {}
        self._destinations: dict[tuple[str, int], Writer] = {}
        self.control = self._rows[self._files["cr"][0]].view("u4")[:, :1, None]
        self.in_ieee_mode = False  # Whether every thread rounds to the nearest and keeps denormals.

    def reset(self) -> None:
        self._rows.view("u2")[...] = POISON
        self._flags[...] = np.unpackbits(poisoned(_FLAGS * 4), bitorder="little")
        self.control[...] = 0
        self.in_ieee_mode = False

    def block(self, first: int, count: int) -> np.ndarray:
        """Returns a view of whole general registers, as [register, thread, byte]."""
        if first + count > self._files["r"][1]:
            raise Fault(f"r{first + count - 1} is beyond the kernel's {self._files['r'][1]} registers")
        return self._rows[first : first + count]

    def flag(self, name: str, first_lane: int, size: int) -> np.ndarray:
        """Returns a view of the bits of a flag register, such as "f1.0", that belong to some lanes."""
        register, start = int(name[1]), 16 * int(name[3]) + first_lane
        if register >= _FLAGS or start + size > 32:
            raise Fault(f"{name} has no bits for lanes {first_lane} to {first_lane + size - 1}")
        return self._flags[:, 32 * register + start :][:, :size].reshape(self.threads, *halves(size))

    def source(self, text: str, size: int) -> Source:
        if (text, size) not in self._sources:
            self._sources[text, size] = self._source(text, size) if "<" in text else _immediate(text, size)
        return self._sources[text, size]

    def destination(self, text: str, size: int) -> Writer:
        """Returns a function that writes values to the enabled lanes. It truncates integers that are too wide."""
        if (text, size) not in self._destinations:
            self._destinations[text, size] = self._destination(text, size)
        return self._destinations[text, size]

    def _source(self, text: str, size: int) -> Source:
        if text == "sr0.2<0;1,0>:ud":  # The dispatch mask has the lanes that a thread starts with, which are all.
            return _immediate(f"{(1 << self._simd) - 1}:ud", size)
        operand = _parse(text)
        if operand["file"] == "f":
            read = _flag_reader(self._flag_operand(operand, size), datatypes.STORAGE[operand["datatype"]])
        elif (view := self._view(operand, size)) is not None:

            def read() -> np.ndarray:
                return view
        else:
            elements, index = self._scattered(operand, size)

            def read() -> np.ndarray:
                return elements.take(index())

        sign = operand["sign"]
        return Source(read, operand["datatype"], sign == "-", sign == "~", bool(operand["absolute"]))

    def _destination(self, text: str, size: int) -> Writer:
        operand = _parse(text)
        if operand["sign"] or operand["absolute"] or not operand["region"].isdigit():
            raise Unsupported(f"unknown destination {text}")
        if operand["file"] == "null":
            return lambda values, mask: None
        if operand["file"] == "f":
            return _flag_writer(self._flag_operand(operand, size), datatypes.STORAGE[operand["datatype"]])
        view = self._view(operand, size)
        if view is None:
            return _scattered_writer(*self._scattered(operand, size))
        if operand["file"] != "cr":
            return functools.partial(assign, view)

        def write_control(values: np.ndarray, mask: Mask) -> None:
            assign(view, values, mask)
            if (self.control & datatypes.ALTERNATIVE_MODE).any():
                raise Unsupported("the alternative float mode")
            mode = self.control & (datatypes.IEEE_MODE | datatypes.ROUNDING_BITS)
            self.in_ieee_mode = bool((mode == datatypes.IEEE_MODE).all())

        return write_control

    def _flag_operand(self, operand: re.Match, size: int) -> np.ndarray:
        """Returns the bits of a flag register that an instruction uses as an integer."""
        if size > 1 or operand["datatype"] not in ("w", "uw", "d", "ud"):
            raise Unsupported(f"unknown use of a flag register, {operand[0]}")
        bits = 8 * datatypes.STORAGE[operand["datatype"]].itemsize
        name = f"f{operand['number']}.{int(operand['element'] or 0) * bits // 16}"
        return self.flag(name, 0, bits).reshape(self.threads, 1, bits)

    def _locate(self, operand: re.Match, size: int) -> tuple[int, tuple[int, ...]]:
        """Returns a direct operand's first row, and each lane's offset in bytes from the start of that row."""
        file, number, offsets, _ = direct_operand(operand[0], size)
        if file not in self._files:
            raise Unsupported(f"unknown register {operand[0]}")
        first_row, count = self._files[file]
        if number + max(offsets) // REGISTER_BYTES >= count:
            raise Fault(f"{operand[0]} reaches beyond the {count} registers of its file")
        return first_row + number, offsets

    def _view(self, operand: re.Match, size: int) -> np.ndarray | None:
        """Returns a view of an operand, or None if strides cannot describe it."""
        if operand["pointer"]:
            return None
        row, offsets = self._locate(operand, size)
        row_bytes = self.threads * REGISTER_BYTES
        strided = _as_strides(offsets, row_bytes)
        if strided is None:
            return None
        start, half_stride, lane_stride = strided
        shape, strides = (self.threads, *halves(size)), (REGISTER_BYTES, half_stride, lane_stride)
        return np.ndarray(shape, datatypes.STORAGE[operand["datatype"]], self._rows, row * row_bytes + start, strides)

    def _scattered(self, operand: re.Match, size: int) -> tuple[np.ndarray, Reader]:
        """Returns the whole file as elements of the operand's type, and a function that gives each lane's index."""
        dtype = datatypes.STORAGE[operand["datatype"]]
        thread_starts = np.arange(self.threads)[:, None] * REGISTER_BYTES

        def index_of(addresses: np.ndarray) -> np.ndarray:
            places = addresses // REGISTER_BYTES * (self.threads * REGISTER_BYTES) + addresses % REGISTER_BYTES
            return ((places + thread_starts) // dtype.itemsize).reshape(self.threads, *halves(size))

        elements = self._rows.reshape(-1).view(dtype)
        if not operand["pointer"]:
            row, offsets = self._locate(operand, size)
            index = index_of(row * REGISTER_BYTES + np.array(offsets))
            return elements, lambda: index

        lanes, displacement = np.arange(size), int(operand["displacement"] or 0)
        if rows := re.fullmatch(r"(\d+),(\d+)", operand["region"]):  # Each row of the region has its own address.
            width, stride = int(rows[1]), int(rows[2])
            which, steps = lanes // width, lanes % width * stride * dtype.itemsize
        else:
            which, steps = lanes * 0, np.array(_lane_offsets(operand["region"], 0, size, dtype.itemsize))
        pointers = self._rows[self._files["a"][0]].view("u2")[:, int(operand["pointer"]) :]
        # A disabled lane may hold any address, so addresses wrap around.
        file_bytes = self._files["r"][1] * REGISTER_BYTES
        return elements, lambda: index_of((pointers[:, which] + (steps + displacement)) % file_bytes)


def direct_operand(text: str, size: int) -> tuple[str, int, tuple[int, ...], int]:
    """Returns an operand's file, its register, each lane's offset in bytes from there, and the size of an element."""
    operand = _parse(text)
    itemsize = datatypes.STORAGE[operand["datatype"]].itemsize
    offsets = _lane_offsets(operand["region"], int(operand["element"] or 0), size, itemsize)
    return operand["file"], int(operand["number"] or 0), offsets, itemsize


@functools.cache
def _parse(text: str) -> re.Match:
    operand = _OPERAND.fullmatch(text)
    if not operand or operand["datatype"] not in datatypes.STORAGE:
        raise Unsupported(f"unknown operand {text}")
    return operand


@functools.cache
def _lane_offsets(region: str, element: int, size: int, itemsize: int) -> tuple[int, ...]:
    """A region <V;W,H> has rows of W elements. Its rows are V elements apart, and those within a row H apart."""
    if region.isdigit():
        vertical, width, horizontal = int(region), 1, 0
    elif full := re.fullmatch(r"(\d+);([1-9]\d*),(\d+)", region):
        vertical, width, horizontal = map(int, full.groups())
    elif short := re.fullmatch(r"(\d+);(\d+)", region):  # An instruction with three sources implies the width.
        vertical, horizontal = map(int, short.groups())
        width = vertical // horizontal if horizontal else 1
    else:
        width = 0
    if not width:
        raise Unsupported(f"unknown region <{region}>")
    return tuple((element + lane // width * vertical + lane % width * horizontal) * itemsize for lane in range(size))


@functools.cache
def _as_strides(offsets: tuple[int, ...], row_bytes: int) -> tuple[int, int, int] | None:
    """Returns the start, the stride between halves and the stride between lanes that give these offsets, if any do."""
    places = [offset // REGISTER_BYTES * row_bytes + offset % REGISTER_BYTES for offset in offsets]
    count, width = halves(len(offsets))
    half_stride = places[width] - places[0] if count > 1 else 0
    lane_stride = places[1] - places[0] if width > 1 else 0
    strided = [places[0] + half * half_stride + lane * lane_stride for half in range(count) for lane in range(width)]
    return (places[0], half_stride, lane_stride) if strided == places else None


def _immediate(text: str, size: int) -> Source:
    number, _, datatype = text.rpartition(":")
    if datatype in ("v", "uv"):
        value = np.resize(datatypes.packed_vector(number, signed=datatype == "v"), (1, *halves(size)))
        datatype = "w" if datatype == "v" else "uw"
    elif datatype in datatypes.STORAGE:
        value = datatypes.immediate(number, datatype)
    else:
        raise Unsupported(f"unknown operand {text}")
    return Source(lambda: value, datatype, constant=True)


def _flag_reader(bits: np.ndarray, dtype: np.dtype) -> Reader:
    return lambda: np.packbits(bits, axis=2, bitorder="little").view(dtype)


def _flag_writer(bits: np.ndarray, dtype: np.dtype) -> Writer:
    words = np.empty((len(bits), 1, 1), dtype)

    def write(values: np.ndarray, mask: Mask) -> None:
        words[...] = values
        assign(bits, np.unpackbits(words.view("u1"), axis=2, bitorder="little"), mask)

    return write


def _scattered_writer(elements: np.ndarray, index: Reader) -> Writer:
    def write(values: np.ndarray, mask: Mask) -> None:
        places, values, enabled = np.broadcast_arrays(index(), values, True if mask is None else mask)
        elements[places[enabled]] = values[enabled]

    return write
