"""Runs trials in a child process, each under a time limit, and replaces the child when one kills it."""

import contextlib
import multiprocessing
import signal
import subprocess
import sys
from typing import Any

from sglang_xpu import device
from sglang_xpu.ops.core import tiles
from sglang_xpu.providers.selfcheck.trial import Outcome, Suite, Trial

# In seconds. Intel's compiler has taken 35 s for one kernel, and a case may need several, and their launchers.
CASE_LIMIT = 180
START_LIMIT = 300


class Lost(Exception):
    """The child ended, or was ended, without an answer."""

    def __init__(self, how: str, lasting: bool) -> None:
        super().__init__(how)
        self.lasting = lasting


class Checker:
    """The child starts when first needed, on this process's GPU and with its tiles."""

    def __init__(self, suite: Suite) -> None:
        self._suite = suite
        self._child: subprocess.Popen[bytes] | None = None
        self._trials: list[Trial] = []
        self.unable: str | None = None  # why no child can start

    def trials(self) -> list[Trial]:
        """What the suite holds. Raises `Lost` if the child cannot start."""
        if self._child is None and self.unable is None:
            self._start()
        if self.unable:
            raise Lost(self.unable, lasting=False)
        return self._trials

    def check(self, trial: Trial) -> Outcome:
        try:
            self.trials()
            outcome, device_works = self._ask(trial, CASE_LIMIT)
        except Lost as lost:
            return Outcome(str(lost), lasting=lost.lasting)
        if not device_works:
            self.close()
        return outcome

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.kill()
            self._connection.close()
            with contextlib.suppress(subprocess.TimeoutExpired):  # one that is stuck in the driver cannot be reaped
                child.wait(10)

    def _start(self) -> None:
        # Not multiprocessing: its spawn would import the server's main module again, and a GPU does not survive a fork.
        self._connection, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-P", "-m", f"{__package__}.child", str(theirs.fileno())]
        try:
            with theirs:
                self._child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[theirs.fileno()])
            answer = self._ask(
                (self._suite, device.module().current_device(), tiles.adopted(), CASE_LIMIT), START_LIMIT
            )
        except (Lost, OSError) as error:
            answer = str(error)
        if isinstance(answer, str):
            self.unable = f"the checking process could not start: {answer}"
            self.close()
        else:
            self._trials = answer

    def _ask(self, question: Any, limit: int) -> Any:
        assert self._child
        try:
            self._connection.send(question)
            if self._connection.poll(limit):
                return self._connection.recv()
            lost = Lost(f"it hung: no answer in {limit} s", lasting=True)
        except (EOFError, ConnectionError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(10)
            status = self._child.returncode or 0
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            # Those two come from outside, as when the machine runs out of memory.
            lost = Lost(f"it crashed ({how})", lasting=-status not in (signal.SIGKILL, signal.SIGTERM))
        self.close()
        raise lost
