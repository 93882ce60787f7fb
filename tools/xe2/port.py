"""Connects one message to its memory, and shows its accesses to the counter and to the race detector."""

from dataclasses import dataclass

import numpy as np

from tools.xe2.counts import Counter
from tools.xe2.listing import Message
from tools.xe2.memory import Memory
from tools.xe2.races import RaceDetector
from tools.xe2.registers import Mask


@dataclass(frozen=True)
class Port:
    at: int
    text: str
    message: Message
    memory: Memory
    races: RaceDetector | None
    counter: Counter | None
    only_counts: bool  # The message moves no data, as it is a prefetch or as nothing needs its values.

    def load(self, addresses: np.ndarray, mask: Mask, size: int, alignment: int) -> np.ndarray:
        data = self.memory.read(addresses, mask, size, alignment)
        self.count(addresses, mask, size)
        if self.races:
            self.races.note(self.text, False, addresses, mask, size)
        return data

    def store(self, addresses: np.ndarray, mask: Mask, data: np.ndarray, alignment: int) -> None:
        self.memory.write(addresses, mask, data, alignment)
        self.count(addresses, mask, data.shape[1])
        if self.races:
            self.races.note(self.text, True, addresses, mask, data.shape[1])

    def count(self, addresses: np.ndarray, mask: Mask, size: int) -> None:
        if self.counter:
            self.counter.note_access(self.at, self.message, addresses, mask, size)
