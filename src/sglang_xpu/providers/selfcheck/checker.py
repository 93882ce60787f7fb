"""Runs the self-check's trials in a subprocess, which is replaced when a trial kills it or breaks its device."""

import contextlib
import signal

from sglang_xpu import device
from sglang_xpu.child import Child, Crashed, Failed, Raised
from sglang_xpu.ops.core import tiles
from sglang_xpu.ops.core.spec import Specs
from sglang_xpu.providers.selfcheck import compilers
from sglang_xpu.providers.selfcheck.runner import Runner
from sglang_xpu.providers.selfcheck.trial import Outcome, Suite, Trial

# In seconds. Intel's compiler has taken 35 s for one kernel, and a case may need several kernels and their launchers.
CASE_LIMIT = 180
START_LIMIT = 300


class Checker:
    """The subprocess starts when it is first needed, on this process's GPU and with this process's tiles.

    While it runs, other processes compile the kernels of the layers in `specs` ahead of it.
    """

    def __init__(self, suite: Suite, specs: Specs = ()) -> None:
        self._suite, self._specs = suite, specs
        self._processes = contextlib.ExitStack()
        self._child: Child | None = None
        self._trials: list[Trial] = []
        self.unable: str | None = None  # why the subprocess cannot start

    def trials(self) -> list[Trial]:
        """Returns the suite's trials. If the subprocess cannot start, there are none and `unable` says why."""
        self._start()
        return self._trials

    def check(self, trial: Trial) -> Outcome:
        if not (child := self._start()):
            return Outcome(self.unable, lasting=False)
        try:
            outcome, device_works = child.call(Runner.check, trial)
        except Failed as failure:
            outcome, device_works = Outcome(str(failure), lasting=not _was_killed(failure)), False
        if not device_works:
            self.close()
        return outcome

    def close(self) -> None:
        self._processes.close()
        self._child = None

    def _start(self) -> Child | None:
        """Returns the running subprocess, or None if it cannot start."""
        if self._child is None and self.unable is None:
            try:
                self._child = self._processes.enter_context(Child(START_LIMIT))
                if self._specs:
                    compilers.start(self._specs, self._processes)
                self._child.hold(Runner, self._suite, device.module().current_device(), tiles.adopted())
                self._trials = self._child.call(Runner.trials)
                self._child.limit = CASE_LIMIT
            except (Failed, OSError) as failure:
                why = failure.error if isinstance(failure, Raised) else failure
                self.unable = f"the checking process could not start: {why}"
                self.close()
        return self._child


def _was_killed(failure: Failed) -> bool:
    """SIGKILL and SIGTERM come from outside, as from the OOM killer, so the GPU kernel is not to blame."""
    return isinstance(failure, Crashed) and -failure.status in (signal.SIGKILL, signal.SIGTERM)
