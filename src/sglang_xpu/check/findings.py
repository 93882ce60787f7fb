"""What a check can say about one thing."""

from typing import Literal, NamedTuple

Status = Literal["unchecked", "right", "refused", "fails", "wrong"]
ORDER: tuple[Status, ...] = ("unchecked", "right", "refused", "fails", "wrong")  # the last is the worst


class Finding(NamedTuple):
    subject: str  # such as "memory", "text" or "adapters"
    status: Status
    detail: str

    @property
    def bad(self) -> bool:
        return self.status not in ("unchecked", "right")


class Unchecked(Exception):
    """Something that we cannot try. The text says why."""
