"""The memories that messages reach, with their checks of bounds and alignment.

An access gives one address for each lane, as [thread, lane], and moves the same number of bytes at each.
"""

from dataclasses import dataclass

import numpy as np

from tools.xe2.errors import Fault
from tools.xe2.registers import POISON, Mask, poisoned

LINE_BYTES = 64
# Buffers lie far apart, so an address names its buffer, and an overrun never reaches a neighbour.
_BUFFER_BITS = 40
# Each buffer starts just below a multiple of 2^32, so that an address computed without its carry is a fault.
_BUFFER_START = (1 << 32) - 4 * LINE_BYTES


@dataclass(frozen=True, eq=False)
class Pointer:
    """A kernel's pointer argument. The kernel may use all of `storage`, which starts on a cache line."""

    storage: np.ndarray  # Bytes, in one dimension.
    offset: int = 0
    name: str = ""


def buffer_of(lines: np.ndarray) -> np.ndarray:
    """Returns the index of the buffer that holds each cache line."""
    return (lines * LINE_BYTES >> _BUFFER_BITS) - 1


def active(values: np.ndarray, mask: Mask) -> np.ndarray:
    """Returns the values of the enabled lanes, with the dimensions of thread and lane flattened into one."""
    return values.reshape(-1, *values.shape[2:]) if mask is None else values[mask]


def _check_alignment(addresses: np.ndarray, alignment: int) -> None:
    if alignment > 1 and np.bitwise_or.reduce(addresses) % alignment:
        raise Fault(f"an address is not aligned to {alignment} bytes")


class _Bytes:
    """Moves runs of bytes at any offsets, by indexing a view whose elements overlap."""

    def __init__(self, storage: np.ndarray) -> None:
        self._storage = storage
        self._runs: dict[int, np.ndarray] = {}

    def _runs_of(self, size: int) -> np.ndarray:
        if size not in self._runs:
            dtype = f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"
            self._runs[size] = np.ndarray(len(self._storage) - size + 1, dtype, self._storage, 0, (1,))
        return self._runs[size]

    def read(self, offsets: np.ndarray, size: int) -> np.ndarray:
        return self._runs_of(size)[offsets].view("u1").reshape(-1, size)

    def write(self, offsets: np.ndarray, data: np.ndarray) -> None:
        runs = self._runs_of(data.shape[1])
        runs[offsets] = np.ascontiguousarray(data).view(runs.dtype)[:, 0]


class GlobalMemory:
    """The storage of a launch's pointers. `read` and `write` need at least one enabled lane, as in every memory."""

    def __init__(self) -> None:
        self.buffers: list[Pointer] = []
        self._bytes: list[_Bytes] = []

    def address_of(self, pointer: Pointer) -> int:
        """Gives a pointer's storage a place, unless it has one, and returns the pointer's address."""
        storage = pointer.storage
        if storage.dtype != np.uint8 or storage.ndim != 1 or not storage.flags.c_contiguous:
            raise ValueError("a pointer's storage must be contiguous bytes, in one dimension")
        extents = [(buffer.storage.ctypes.data, len(buffer.storage)) for buffer in self.buffers]
        extent = storage.ctypes.data, len(storage)
        if extent not in extents:
            extents.append(extent)
            self.buffers.append(pointer)
            self._bytes.append(_Bytes(storage))
        return _start_of(extents.index(extent)) + pointer.offset

    def read(self, addresses: np.ndarray, mask: Mask, size: int, alignment: int) -> np.ndarray:
        """Returns [enabled lane, size] bytes."""
        addresses = active(addresses, mask)
        parts = self._split(addresses, size, alignment)
        if len(parts) == 1:
            return parts[0][0].read(parts[0][2], size)
        data = np.empty((len(addresses), size), "u1")
        for buffer, lanes, offsets in parts:
            data[lanes] = buffer.read(offsets, size)
        return data

    def write(self, addresses: np.ndarray, mask: Mask, data: np.ndarray, alignment: int) -> None:
        """Takes [enabled lane, size] bytes. Where two lanes have one address, the later one wins."""
        for buffer, lanes, offsets in self._split(active(addresses, mask), data.shape[1], alignment):
            buffer.write(offsets, data[lanes])

    def _split(
        self, addresses: np.ndarray, size: int, alignment: int
    ) -> list[tuple[_Bytes, np.ndarray | slice, np.ndarray]]:
        """Checks addresses, and returns each buffer that they reach, with its lanes and their offsets in it."""
        lowest, highest = int(addresses.min()), int(addresses.max())
        if lowest >> _BUFFER_BITS != highest >> _BUFFER_BITS:
            owners = addresses >> _BUFFER_BITS
            return [
                (buffer, owners == owner, offsets)
                for owner in np.unique(owners)
                for buffer, _, offsets in self._split(addresses[owners == owner], size, alignment)
            ]
        index = (lowest >> _BUFFER_BITS) - 1
        if not 0 <= index < len(self.buffers):
            raise Fault(f"the address {lowest % (1 << 64):#x} is in no argument's storage")
        start, buffer = _start_of(index), self.buffers[index]
        if lowest < start or highest + size > start + len(buffer.storage):
            offset = (lowest if lowest < start else highest) - start
            raise Fault(
                f"{size} bytes at offset {offset} are outside the {len(buffer.storage)} bytes of "
                f"{buffer.name or f'buffer {index}'}"
            )
        _check_alignment(addresses, alignment)
        return [(self._bytes[index], slice(None), addresses - start)]


def _start_of(index: int) -> int:
    return (index + 1 << _BUFFER_BITS) + _BUFFER_START


class LocalMemory:
    """A memory whose addresses start at 0, with a copy for each run of `sharers` threads.

    A read that starts inside it may end up to `overread` bytes past it, where it gets poison.
    """

    def __init__(self, name: str, size: int, threads: int, sharers: int, overread: int = 0) -> None:
        self._name, self._size, self._overread = name, size, overread
        pitch = -(-(size + overread) // LINE_BYTES) * LINE_BYTES
        self.copies = poisoned(threads // sharers, pitch)
        self._bytes = _Bytes(self.copies.reshape(-1))
        self._starts = (np.arange(threads) // sharers * pitch)[:, None]

    def reset(self) -> None:
        self.copies.view("u2")[...] = POISON

    def read(self, addresses: np.ndarray, mask: Mask, size: int, alignment: int) -> np.ndarray:
        offsets = self._offsets(addresses, mask, size, alignment, min(self._overread, size - 1))
        return self._bytes.read(offsets, size)

    def write(self, addresses: np.ndarray, mask: Mask, data: np.ndarray, alignment: int) -> None:
        self._bytes.write(self._offsets(addresses, mask, data.shape[1], alignment), data)

    def _offsets(self, addresses: np.ndarray, mask: Mask, size: int, alignment: int, slack: int = 0) -> np.ndarray:
        used = active(addresses, mask)
        highest = int(used.max())  # These addresses are unsigned.
        if highest + size > self._size + slack:
            raise Fault(f"{size} bytes at offset {highest} are outside the {self._size} bytes of {self._name}")
        _check_alignment(used, alignment)
        return active(addresses + self._starts, mask)


Memory = GlobalMemory | LocalMemory
