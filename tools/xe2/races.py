"""Finds a missing barrier: a byte of shared memory that one thread writes and another reads, with none in between.

Threads run in step here, so such a race gives the right value by luck. The accesses since each group's last barrier
are kept, and are compared at its next barrier. Usually they are all reads or all writes, and that costs nothing.
"""

from dataclasses import dataclass

import numpy as np

from tools.xe2.errors import Fault
from tools.xe2.registers import Mask

_ADDRESS_BITS = 20  # Shared memory is smaller than this.


@dataclass
class _Access:
    addresses: np.ndarray
    mask: np.ndarray
    size: int


class RaceDetector:
    def __init__(self, warps: int) -> None:
        self._warps = warps
        self._reads: dict[str, list[_Access]] = {}  # By the text of the instruction.
        self._writes: dict[str, list[_Access]] = {}

    def note(self, text: str, writes: bool, addresses: np.ndarray, mask: Mask, size: int) -> None:
        if self._warps == 1:
            return
        mask = np.ones(addresses.shape, bool) if mask is None else mask.copy()
        earlier = (self._writes if writes else self._reads).setdefault(text, [])
        # A loop with no barrier would otherwise keep the same access for every trip.
        if not (
            earlier and np.array_equal(earlier[-1].addresses, addresses) and np.array_equal(earlier[-1].mask, mask)
        ):
            earlier.append(_Access(addresses, mask, size))

    def barrier(self, passing: np.ndarray) -> None:
        """Checks the accesses so far, and forgets those of the groups that pass."""
        if self._reads and self._writes:
            self._check()
        if passing.all():
            self._reads, self._writes = {}, {}
            return
        staying = np.repeat(~passing, self._warps)[:, None]
        for log in self._reads, self._writes:
            for text, accesses in list(log.items()):
                log[text] = [_Access(each.addresses, each.mask & staying, each.size) for each in accesses]
                log[text] = [each for each in log[text] if each.mask.any()]
                if not log[text]:
                    del log[text]

    def _check(self) -> None:
        accesses = [each for log in (self._reads, self._writes) for accesses in log.values() for each in accesses]
        unit = min(4, *(each.size for each in accesses))
        if unit > 1 and any((each.addresses[each.mask] % unit).any() for each in accesses):
            unit = 1
        written = {text: self._cells(accesses, unit) for text, accesses in self._writes.items()}
        all_written = np.sort(np.concatenate(list(written.values())))
        places = all_written // self._warps
        for reader, accesses in self._reads.items():
            read = self._cells(accesses, unit)
            # Triton lets several threads store one value. One that has stored it may read it back.
            racing = read[_among(read // self._warps, places) & ~_among(read, all_written)]
            if racing.size:
                place, warp = divmod(int(racing[0]), self._warps)
                writer = next(text for text, cells in written.items() if (cells // self._warps == place).any())
                raise Fault(
                    f"a barrier is missing: thread {warp} reads byte {place % (1 << _ADDRESS_BITS)} of shared memory "
                    f"by `{reader}`, and another thread writes it by `{writer}`"
                )

    def _cells(self, accesses: list[_Access], unit: int) -> np.ndarray:
        """Returns one number for the group, the address and the thread of each `unit` bytes that were accessed."""
        cells = []
        for access in accesses:
            groups, warps = np.divmod(np.nonzero(access.mask)[0][:, None], self._warps)
            addresses = access.addresses[access.mask][:, None] + np.arange(0, access.size, unit)
            cells.append((((groups << _ADDRESS_BITS) + addresses) * self._warps + warps).ravel())
        return np.concatenate(cells)


def _among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    return ordered.take(np.searchsorted(ordered, values), mode="clip") == values
