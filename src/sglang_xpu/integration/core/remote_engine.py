"""A real engine in a process of its own, whose requests are timed there. A process can hold only one engine."""

import multiprocessing
import os
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


class RemoteEngine:
    """Creating one only starts its imports. It takes no device memory before `start`."""

    def __init__(self, label: str, providers: str = "") -> None:
        """`providers`, if given, is this engine's SGLANG_XPU_PROVIDER."""
        context = multiprocessing.get_context("spawn")
        self.label = label
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, providers))
        self._process.start()
        theirs.close()

    def start(self, **options: Any) -> None:
        """Begins `sglang.Engine(**options)`, and returns at once."""
        self._pipe.send(options)

    def call(self, function: Callable[..., Any], *args: Any) -> None:
        """Queues `function(engine, *args)`."""
        self._pipe.send((function, args))

    def submit(self, **request: Any) -> None:
        """Queues `Engine.generate(**request)`. Its answer is the seconds that it took."""
        self.call(_seconds, request)

    def answer(self) -> Any:
        """That of the oldest call still unanswered."""
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionResetError):
            raise RuntimeError(f"The engine for {self.label} stopped. Its log is above.") from None

    def stop(self) -> None:
        self._pipe.close()

    def wait(self) -> None:
        self._process.join()


def _seconds(engine: Any, request: dict[str, Any]) -> float:
    start = time.perf_counter()
    engine.generate(**request)
    return time.perf_counter() - start


def _serve(pipe: Connection, providers: str) -> None:
    if providers:
        os.environ["SGLANG_XPU_PROVIDER"] = providers
    from sglang.srt.entrypoints.engine import Engine

    engine = None
    try:
        engine = Engine(**pipe.recv())
        while True:
            function, args = pipe.recv()
            pipe.send(function(engine, *args))
    except (EOFError, ConnectionError):
        pass  # told to stop
    finally:
        if engine:
            engine.shutdown()
