"""The results of a check. Each finding gives the status of one subject, such as memory or adapters."""

import traceback
from typing import Literal, NamedTuple

# "refused": we decline it, with a reason. "fails": it raises or crashes. "wrong": it runs, but its results are off.
Status = Literal["unchecked", "right", "refused", "fails", "wrong"]
ORDER: tuple[Status, ...] = ("unchecked", "right", "refused", "fails", "wrong")  # the last is the worst
OUR_FAULT = "This is a fault in sglang-xpu; please report it."


class Finding(NamedTuple):
    subject: str  # such as "memory", "text" or "adapters"
    status: Status
    detail: str

    @property
    def bad(self) -> bool:
        return self.status not in ("unchecked", "right")


class Unchecked(Exception):
    """Raised for something that cannot be tried. The message says why."""


def is_ours(error: BaseException) -> bool:
    """Returns whether our code raised the error or misused a library, rather than transformers, peft or SGLang."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] in ("transformers", "peft", "sglang"):
            return False
        if module.startswith("sglang_xpu.") and not module.startswith("sglang_xpu.simulator"):
            return True
    return False


def failure(subject: str, error: BaseException) -> Finding:
    """Returns the finding for a bug in sglang-xpu. Its status is "fails", so it cannot pass for a skipped check."""
    cause = " ".join(f"{type(error).__name__}: {error}".split())[:500]
    return Finding(subject, "fails", f"{OUR_FAULT} {cause}")
