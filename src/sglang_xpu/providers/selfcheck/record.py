"""Gives each trial's outcome: the one that an earlier start saved, or else a new one from the checking subprocess."""

import logging
import time
from collections.abc import Iterable
from typing import NamedTuple, NoReturn

from sglang_xpu import settings
from sglang_xpu.ops.core.spec import Specs
from sglang_xpu.providers.selfcheck.checker import Checker
from sglang_xpu.providers.selfcheck.saved import Failures, Saved
from sglang_xpu.providers.selfcheck.trial import Suite, Trial

logger = logging.getLogger(__name__)

enabled = True  # `sglang-xpu check` turns the trials off on the simulator, where they are slow

_PROGRESS_SECONDS = 20
_last_progress: float | None = None


def _show_progress(trial: Trial) -> None:
    """Logs a line now and then, as a first check can take minutes. All of a process's Records share the timer."""
    global _last_progress
    if _last_progress is None:
        logger.info("sglang-xpu: checking the kernels on this GPU. Later starts will skip this.")
    elif time.monotonic() - _last_progress >= _PROGRESS_SECONDS:
        logger.info("sglang-xpu: checking %s...", trial.op)
    else:
        return
    _last_progress = time.monotonic()


class Failed(RuntimeError):
    """A failed self-check stops the launch."""


class Failure(NamedTuple):
    text: str
    lasting: bool = True  # False if the machine's state may be to blame. Such a failure is not saved.


class Record:
    def __init__(self, suite: Suite, specs: Specs = ()) -> None:
        self.saved = Saved()
        self.known = self.saved.read()
        self.new_outcomes: Failures = {}
        self.checker = Checker(suite, specs)
        self.ran = 0
        self.ordinary = False  # whether calling compiled kernels directly has failed, so all use Triton's launcher

    def close(self) -> None:
        self.checker.close()
        if self.new_outcomes:
            self.saved.add(self.new_outcomes)

    def first_failure(self, trials: Iterable[Trial]) -> Failure | None:
        """Runs the trials that have no saved outcome, up to the first that fails or has failed before."""
        if not enabled:
            return None
        for trial in trials:
            why, lasting = self.known.get(trial), True
            if trial not in self.known:
                _show_progress(trial)
                self.ran += 1
                why, _, lasting = self.checker.check(trial)
                if lasting:
                    self.new_outcomes[trial] = why
            if why:
                return Failure(why if self.checker.unable else f"{why}, on [{trial.case}]", lasting)
        return None

    def stop_if_strict(self, subject: str, failure: Failure) -> None:
        if settings.strict():
            self.stop(subject, failure, "SGLANG_XPU_STRICT stops the launch.")

    def stop(self, subject: str, failure: Failure, why: str) -> NoReturn:
        raise Failed(self._message(subject, failure, why))

    def warn(self, subject: str, failure: Failure, remedy: str) -> None:
        logger.warning("%s", self._message(subject, failure, remedy))

    def _message(self, subject: str, failure: Failure, remedy: str) -> str:
        again = f"to check again, delete {self.saved.path}" if failure.lasting else "the next start checks again"
        advice = f"`sglang-xpu doctor` looks for a cause; {again}."
        return f"sglang-xpu: {subject} failed the self-check: {failure.text}. {remedy} {advice}"
