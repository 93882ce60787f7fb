"""Keeps the results of slow steps on disk, under a hash of their inputs. Several processes may share it."""

import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from tools.intel import toolchain


def folder_for(step: str, inputs: tuple[Any, ...], make: Callable[[Path], None]) -> Path:
    """Returns a folder with the `facts.json` and `kernel.*` that `make` writes. Failures are not cached."""
    store = toolchain.HOME / step
    kept = store / hashlib.sha256(repr(inputs).encode()).hexdigest()
    if kept.exists():
        return kept
    store.mkdir(parents=True, exist_ok=True)
    with FileLock(kept.with_suffix(".lock")):  # Two GPU families often need the same SPIR-V at once.
        if not kept.exists():
            with tempfile.TemporaryDirectory(dir=store) as work:
                folder = Path(work)
                make(folder)
                (folder / "kept").mkdir()
                for result in (*folder.glob("kernel.*"), *folder.glob("facts.json")):
                    result.rename(folder / "kept" / result.name)
                (folder / "kept").rename(kept)
    return kept
