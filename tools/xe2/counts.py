"""Counts what the threads of a run do, for the cost model."""

from dataclasses import dataclass, field

import numpy as np

from tools.xe2.listing import Message
from tools.xe2.memory import LINE_BYTES, Pointer
from tools.xe2.payload import Group
from tools.xe2.registers import Mask

_BANKS = 16
_BANK_BYTES = 4
_NONE = -1  # In place of the line or the word of a disabled lane.
_LINE_BITS = 44  # The number of a line fits in these, with its group above them.


@dataclass
class Counts:
    """The first four arrays have an entry for each instruction, which is summed over all threads."""

    runs: np.ndarray
    bytes: np.ndarray  # Those that enabled lanes move, or the part of a 2D block that is inside its surface.
    lines: np.ndarray  # The distinct cache lines of each message to global or spill memory, prefetches included.
    bank_rounds: np.ndarray  # For each message to shared memory, the most distinct words that it needs of one bank.
    groups: list[Group]
    threads: int
    buffers: list[Pointer]
    lengths: np.ndarray  # For each group, the instructions that its threads run in all.
    # For each group, the distinct lines of global memory that it reads or prefetches, and that it writes, in order.
    read: list[np.ndarray] = field(default_factory=list)
    written: list[np.ndarray] = field(default_factory=list)
    # Each instruction that the first thread runs, with the lines that its whole group reads or prefetches by it.
    trace: list[tuple[int, np.ndarray | None]] = field(default_factory=list)


class _LineSet:
    """The distinct lines of each group of a batch."""

    def __init__(self) -> None:
        self._known = np.empty(0, "i8")
        self._new: list[np.ndarray] = []
        self._new_count = 0

    def add(self, groups_and_lines: np.ndarray) -> None:
        self._new.append(groups_and_lines)
        self._new_count += len(groups_and_lines)
        if self._new_count > max(len(self._known), 1 << 20):
            self._merge()

    def _merge(self) -> None:
        self._known = _distinct(np.concatenate([self._known, *self._new]))
        self._new, self._new_count = [], 0

    def by_group(self, groups: int) -> list[np.ndarray]:
        self._merge()
        starts = np.searchsorted(self._known, np.arange(1, groups) << _LINE_BITS)
        return np.split(self._known % (1 << _LINE_BITS), starts)


class Counter:
    """Fills a `Counts`, one batch after another."""

    def __init__(self, instructions: int, groups: list[Group], warps: int, buffers: list[Pointer]) -> None:
        by_instruction, lengths = np.zeros((4, instructions), "i8"), np.zeros(len(groups), "i8")
        self.counts = Counts(*by_instruction, groups, len(groups) * warps, buffers, lengths)
        self._warps = warps
        self._read, self._written = _LineSet(), _LineSet()
        self._groups_done = 0
        # The instructions that one set of threads has run since the set last changed.
        self._stretch: list[int] = []
        self._running = np.zeros(0, bool)
        self._tracing = False
        self._known_rounds: dict[tuple[int, int, bytes], int] = {}

    def note_run(self, at: int, running: np.ndarray) -> None:
        """`running` must be a new array whenever the set of threads has changed."""
        if running is not self._running:
            self._end_stretch()
            self._running, self._tracing = running, not self._groups_done and running[0]
        self._stretch.append(at)
        if self._tracing:
            self.counts.trace.append((at, None))

    def _end_stretch(self) -> None:
        if self._stretch:
            lengths = self.counts.lengths[self._groups_done :]
            by_group = self._running.reshape(-1, self._warps).sum(1)[: len(lengths)]
            lengths[: len(by_group)] += by_group * len(self._stretch)
            np.add.at(self.counts.runs, self._stretch, by_group.sum())
            self._stretch = []

    def note_access(self, at: int, message: Message, addresses: np.ndarray, mask: Mask, size: int) -> None:
        self.counts.bytes[at] += size * (addresses.size if mask is None else np.count_nonzero(mask))
        if message.space == "shared":
            self.counts.bank_rounds[at] += self._bank_rounds(addresses, mask, size)
        elif message.space != "payload":
            lines, first = _units(addresses, mask, size, LINE_BYTES)
            self.counts.lines[at] += np.count_nonzero(first)
            if message.space == "global":
                self._note_lines(at, message, lines, first)

    def end_batch(self, groups: int) -> None:
        self._end_stretch()
        self.counts.read += self._read.by_group(groups)
        self.counts.written += self._written.by_group(groups)
        self._read, self._written = _LineSet(), _LineSet()
        self._groups_done += groups

    def _note_lines(self, at: int, message: Message, lines: np.ndarray, first: np.ndarray) -> None:
        groups = np.arange(len(lines))[:, None] // self._warps
        # A prefetch may have any address.
        groups_and_lines = ((groups << _LINE_BITS) + lines % (1 << _LINE_BITS))[first]
        if not message.operation.startswith("load"):
            self._written.add(groups_and_lines)
        if not message.operation.startswith("store"):
            self._read.add(groups_and_lines)
            if self._tracing:
                self.counts.trace[-1] = at, _distinct(lines[: self._warps][first[: self._warps]])

    def _bank_rounds(self, addresses: np.ndarray, mask: Mask, size: int) -> int:
        # A loop's addresses in shared memory seldom change from trip to trip.
        key = size, addresses.shape[1], (addresses if mask is None else np.where(mask, addresses, _NONE)).tobytes()
        if key not in self._known_rounds:
            words, first = _units(addresses, mask, size, _BANK_BYTES)
            banks = (np.arange(len(words))[:, None] * _BANKS + words % _BANKS)[first]
            loads = np.bincount(banks, minlength=len(words) * _BANKS).reshape(-1, _BANKS)
            self._known_rounds[key] = int(loads.max(1).sum())
        return self._known_rounds[key]


def _units(addresses: np.ndarray, mask: Mask, size: int, unit: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lines or words that each thread touches, in order, and marks the first mention of each."""
    units = (addresses[:, :, None] + np.array([*range(0, size - 1, unit), size - 1])) // unit
    if mask is not None:
        units[~mask] = _NONE
    units = units.reshape(len(units), -1)
    units.sort(axis=1)
    first = units != _NONE
    first[:, 1:] &= units[:, 1:] != units[:, :-1]
    return units, first


def _distinct(values: np.ndarray) -> np.ndarray:
    """As `np.unique`, which is several times slower."""
    values = np.sort(values)
    first = np.ones(len(values), bool)
    first[1:] = values[1:] != values[:-1]
    return values[first]
