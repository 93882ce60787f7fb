"""Where torch has Intel's own tuned kernel, it is timed beside ours on the user's GPU, and the faster serves.

The winner is saved: two providers round differently, and a seed should give the same video after a restart.
"""

import json
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton

from sglang_xpu import device, ops, providers, settings
from sglang_xpu.ops.models import Model
from sglang_xpu.ops.spec import Case, Maker
from sglang_xpu.providers.files import write_json
from sglang_xpu.providers.selfcheck.saved import Saved

logger = logging.getLogger(__name__)

FORMAT = 1
ROUNDS = 3


def prefer_fastest(name: str, model: Model) -> bool:
    """Whether that changed who serves the op. Only the first model to ask in a process has a say."""
    op, before = ops.declared()[name], providers.choice(name)
    runs = providers.runnable(name)
    if len(runs) < 2 or providers.by_hand(name) or providers.preferred(name) == before.provider or _interpreted():
        return False
    case = next(iter((op.timed or op.shapes)(model)))
    path = settings.cache_dir() / f"fastest-{name}-{Saved().key}.json"
    winners = _read(path)
    if winners.get(case.name) not in runs:
        taken = _seconds(runs, case)
        logger.info("sglang-xpu: %s takes %s", name, ", ".join(f"{t * 1e3:.2f} ms in {p}" for p, t in taken.items()))
        winners[case.name] = min(taken, key=taken.__getitem__)
        _write(path, winners)
    providers.prefer(name, winners[case.name])
    return winners[case.name] != before.provider


def _interpreted() -> bool:
    return bool(triton.knobs.runtime.interpret)  # the interpreter would take hours over a case worth timing


def _seconds(runs: dict[str, Callable[..., Any]], case: Case) -> dict[str, float]:
    """Each one's best round, which leaves out the one in which it compiles."""
    arguments, best = case.build(Maker(settings.device_kind(), case.dtype)), dict.fromkeys(runs, math.inf)
    for _ in range(ROUNDS):
        for provider, run in runs.items():
            device.module().synchronize()
            start = time.perf_counter()
            try:
                run(**arguments)
            except torch.OutOfMemoryError:  # SDPA stores every score when it has no fused kernel for a shape
                continue
            device.module().synchronize()
            best[provider] = min(best[provider], time.perf_counter() - start)
    return best


def _read(path: Path) -> dict[str, str]:
    try:
        content = json.loads(path.read_bytes())
        return {case: str(winner) for case, winner in content["winners"].items() if content["format"] == FORMAT}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        logger.warning("sglang-xpu: ignoring %s, which cannot be read (%r).", path, error)
        return {}


def _write(path: Path, winners: dict[str, str]) -> None:
    try:
        write_json(path, {"format": FORMAT, "winners": winners})
    except OSError as error:
        logger.warning("sglang-xpu: cannot save which provider is faster (%s), so each start times them.", error)
