"""The process that runs trials, so that a kernel which crashes or hangs takes nothing else with it."""

import faulthandler
import resource
import signal
import sys
from multiprocessing.connection import Connection

from triton.errors import TritonError

from sglang_xpu import device, providers, settings
from sglang_xpu.ops.core import launch, tiles
from sglang_xpu.ops.core.cases import Maker
from sglang_xpu.ops.core.compare import compare
from sglang_xpu.ops.core.comparison import Mismatch
from sglang_xpu.providers.selfcheck.trial import Entry, Outcome, Trial, brief


def main(parent: Connection) -> None:
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    suite, gpu, tuned, limit = parent.recv()
    entries: dict[Trial, list[Entry]] = {}
    try:
        device.module().set_device(gpu)
        tiles.adopt(tuned)
        device.touch()
        providers.registry()  # as in the server, other packages' providers load before any kernel runs
        for entry in suite():
            entries.setdefault(entry.trial, []).append(entry)
    except Exception as error:
        parent.send(brief(error))
        return
    parent.send(list(entries))
    while True:
        trial = parent.recv()
        signal.alarm(2 * limit)  # a hung kernel must not hold the GPU for ever if the parent is killed meanwhile
        launch.use_ordinary_launch(trial.ordinary)
        outcome = _attempt(entries[trial._replace(ordinary=False)], trial.ordinary)
        parent.send((outcome, outcome.failure is None or device.works()))
        signal.alarm(0)


def _attempt(entries: list[Entry], ordinary: bool) -> Outcome:
    where, errors = settings.device_kind(), []
    try:
        for op, provider, run, case in entries:
            # A kernel's first launch compiles it, and serving lives on the direct ones after that.
            if provider != "torch" and not ordinary and not device.interpreted():
                run(**case.build(Maker(where, case.dtype)))
            errors.append(compare(op, case, run, where))
    except Mismatch as error:
        return Outcome(f"it is wrong: {error}")
    except Exception as error:
        if _is_the_kernel_s(error):
            return Outcome(f"it raised {brief(error)}")
        return Outcome(f"it could not be checked: {brief(error)}", lasting=False)
    return Outcome(error=max(errors))


def _is_the_kernel_s(error: BaseException) -> bool:
    """Only Triton's own errors surely are. A missing compiler and exhausted memory both come as a RuntimeError."""
    return isinstance(error, TritonError) and not isinstance(error.__cause__, MemoryError | OSError | RuntimeError)


if __name__ == "__main__":
    try:
        main(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        sys.exit("sglang-xpu: the process that asked for the check has gone.")
