"""Runs one of our commands in a process that may crash or hang, and keeps whatever it said."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

LOG_LINES = 2000  # enough for a line of progress for each of verify's cases


@dataclass
class Part:
    command: list[str]
    outcome: str = "not run"
    why: str | None = None
    seconds: int = 0
    result: Any = None  # the command's own JSON report
    log: list[str] = field(default_factory=list)  # the end of what else it printed


def run(command: list[str], limit: float) -> Part:
    """`limit` is in seconds. What the command prints on standard error is shown as it comes."""
    part, start = Part(command), time.monotonic()
    # Files, not pipes: a pipe stays open for as long as any process that the command left behind.
    with tempfile.TemporaryDirectory() as folder:
        output, log = Path(folder, "output"), Path(folder, "log")
        with output.open("wb") as stdout, log.open("wb") as stderr:
            child = subprocess.Popen(
                [sys.executable, "-P", "-u", "-X", "faulthandler", "-m", "sglang_xpu", *command],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        try:
            if not _follow(child, log, start + limit):
                part.outcome, part.why = "timed out", f"no end in {limit:g} s; --minutes gives it longer"
        except KeyboardInterrupt:
            part.outcome = "interrupted"
        finally:
            _end(child)
        part.result, stray = _split(output.read_text(errors="replace"))
        part.log = [*stray.splitlines(), *log.read_text(errors="replace").splitlines()][-LOG_LINES:]
    if part.outcome == "not run":
        part.outcome, part.why = _outcome(part, child.returncode)
    part.seconds = round(time.monotonic() - start)
    return part


def _follow(child: subprocess.Popen[bytes], log: Path, deadline: float) -> bool:
    """Whether it ended in time."""
    with log.open(errors="replace") as progress:
        while child.returncode is None and time.monotonic() < deadline:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(0.2)
            print(progress.read(), end="", file=sys.stderr, flush=True)
    return child.returncode is not None


def _end(child: subprocess.Popen[bytes]) -> None:
    """Ends the command and the processes that it started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):  # one that is stuck in the driver cannot be reaped
        child.wait(10)


def _split(output: str) -> tuple[Any, str]:
    """The JSON report, if there is one, and what a driver or library printed around it."""
    found = re.search(r"^\{$.*^\}$", output, re.MULTILINE | re.DOTALL)
    if found:
        with contextlib.suppress(ValueError):
            return json.loads(found[0]), output.replace(found[0], "").strip()
    return None, output


def _outcome(part: Part, status: int) -> tuple[str, str | None]:
    if status < 0:
        return "crashed", signal.strsignal(-status)
    prefix = f"sglang-xpu {part.command[0]}: "  # how a command that stops gives its reason
    reason = next((line.removeprefix(prefix) for line in part.log if line.startswith(prefix)), None)
    if part.result is not None:
        return ("failed", reason) if status else ("passed", None)
    return ("refused", reason) if reason else ("crashed", ": ".join([f"exit status {status}", *part.log[-1:]]))
