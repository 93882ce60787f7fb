"""What `doctor` asks of the installed SGLang."""

import contextlib
import importlib
from typing import Any

from sglang.srt.plugins import load_plugins

from sglang_xpu.host import ledger, stand_in


def seams() -> list[dict[str, Any]]:
    """Every seam's record with its state, and a record for each feature that could not be imported.

    It goes as far as a server does before it reads its flags.
    """
    load_plugins()
    book = ledger.read()
    if not book.problems:
        importlib.import_module("sglang.srt.entrypoints.http_server")
        with contextlib.suppress(ValueError):  # a bad setting, which `doctor` reports by itself
            ledger.require()
    records = []
    for seam in book.seams:
        problem = book.problems.get(seam.target)
        state = "broken" if problem else "applied" if seam in (book.applied or ()) else "unused"
        facts = {"target": seam.target, "kind": seam.kind, "reason": seam.reason, "until": seam.until}
        records.append(facts | {"state": state, "problem": problem})
    blank = {"kind": None, "reason": None, "until": None, "state": "broken"}
    features = book.problems.keys() - {seam.target for seam in book.seams}
    return records + [blank | {"target": name, "problem": book.problems[name]} for name in sorted(features)]


def sgl_kernel() -> str:
    return "the stand-in" if stand_in.installed() else "Intel's wheel"
