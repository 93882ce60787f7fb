"""How much of each card's memory this process holds, and what happens when there is no more."""

import dataclasses

import torch

from sglang_xpu.simulator import cards

_BLOCK = 512  # torch rounds every allocation up to this
_GIB = 1 << 30


@dataclasses.dataclass
class Usage:
    current: int = 0
    peak: int = 0


usage = [Usage() for _ in range(cards.COUNT)]


def require(place: int, size: int) -> None:
    """Raises as torch does. An A-series card gives the same error for one allocation of 4 GiB, however much is free."""
    card = cards.fitted
    free = card.total_memory - usage[place].current
    if size > free or (size >= 4 * _GIB and card.architecture == cards.A770.architecture):
        raise torch.OutOfMemoryError(
            f"XPU out of memory. Tried to allocate {size / _GIB:.2f} GiB. GPU {place} has a total capacity of "
            f"{card.total_memory / _GIB:.2f} GiB of which {free / _GIB:.2f} GiB is free."
        )


class Allocation:
    """Counts for as long as it lives, which is as long as the storage that holds it."""

    __slots__ = ("_counted", "_usage", "size")

    def __init__(self, place: int, size: int) -> None:
        self._usage, self._counted, self.size = usage[place], 0, size
        require(place, size)
        self._counted = -(-size // _BLOCK) * _BLOCK
        self._usage.current += self._counted
        if self._usage.current > self._usage.peak:
            self._usage.peak = self._usage.current

    def __del__(self) -> None:
        self._usage.current -= self._counted


def statistics(place: int) -> dict[str, int]:
    """As `torch.xpu.memory_stats` names them. Freed memory is not cached, so what is reserved is what is allocated."""
    kinds, found = ("allocated_bytes", "active_bytes", "reserved_bytes"), vars(usage[place])
    return {f"{kind}.all.{name}": value for kind in kinds for name, value in found.items()}


def reset_peak(place: int) -> None:
    usage[place].peak = usage[place].current


def free_and_total(place: int) -> tuple[int, int]:
    card = cards.fitted
    if card.is_integrated_gpu:
        raise RuntimeError(f"The device ({card.name}) doesn't support querying the available free memory.")
    return card.total_memory - usage[place].current, card.total_memory
