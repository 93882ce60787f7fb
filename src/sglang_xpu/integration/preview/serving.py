"""The real engine as `check` runs it: it answers a few requests, and reports the cause if a worker fails."""

import functools
import logging
import multiprocessing
import os
import sys
from collections.abc import Callable
from typing import Any

from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers import scheduler
from sglang.srt.plugins import load_plugins

from sglang_xpu import device, settings
from sglang_xpu.integration.preview import arguments
from sglang_xpu.providers.selfcheck import record
from sglang_xpu.weights.readers import rounding

OnError = Callable[[BaseException], None]


class TrialEngine:
    def __init__(self, launch: Any, on_error: OnError) -> None:
        """`launch` is the tuple to pass to `arguments.changed`. A failing worker calls `on_error` before it ends."""
        if device.interpreted():
            _speed_up_simulator()
        load_plugins()
        Engine.run_scheduler_process_func = staticmethod(functools.partial(_run_scheduler, on_error))
        self._engine = Engine(server_args=arguments.changed(*launch))

    def decodes_in_graphs(self) -> bool:
        graphs = self._engine.get_server_info()["internal_states"][0]["cuda_graph_config"]
        return bool(graphs["decode"]["backend"] != "disabled")

    def request(self, method: str, keywords: dict[str, Any]) -> Any:
        """Calls a method of `sglang.Engine`. Returns its list or dict, or else its error message, if it has one."""
        try:
            answer = getattr(self._engine, method)(**keywords)
        except ValueError as error:
            return str(error)
        return answer if isinstance(answer, list | dict) else answer.error_message


class _ErrorHandler(logging.Handler):
    """Passes on the exception that a worker logs. SGLang's workers only log it, and then have the launcher killed."""

    def __init__(self, on_error: OnError) -> None:
        super().__init__(logging.ERROR)
        self.on_error = on_error

    def emit(self, record: logging.LogRecord) -> None:
        if error := sys.exception():
            self.on_error(error)


def _run_scheduler(on_error: OnError, *args: Any, **kwargs: Any) -> None:
    scheduler.logger.addHandler(_ErrorHandler(on_error))
    scheduler.run_scheduler_process(*args, **kwargs)


def _speed_up_simulator() -> None:
    """Serves our ops in torch, with no self-check, as interpreted kernels are slow and say little about a GPU."""
    chosen = {"": "torch"} | settings.providers()
    os.environ["SGLANG_XPU_PROVIDER"] = ",".join(f"{op}={provider}" for op, provider in chosen.items())
    record.enabled = False
    rounding.PEAKS = (-8.0,)  # int4 rounding tries only this code, at which a miniature's weights are exact
    # Forked workers need not import SGLang again. The engine would switch to "spawn", and has no option for that.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda method, force=False: None
