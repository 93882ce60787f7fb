"""The outcomes of earlier starts: a file for each combination of GPU, driver, torch, Triton and kernels."""

import hashlib
import json
import logging
from pathlib import Path
from typing import Any

import torch
import triton

import sglang_xpu
from sglang_xpu import device, ops, providers, settings
from sglang_xpu.ops import tiles
from sglang_xpu.providers.files import write_json
from sglang_xpu.providers.selfcheck.trial import Trial

logger = logging.getLogger(__name__)

FORMAT = 1

Failures = dict[Trial, str | None]  # None for a pass


def circumstances() -> dict[str, Any]:
    """All that an outcome depends on. The kernels' source is in it because an install from git keeps its version."""
    gpu, source = device.current(), hashlib.sha256()
    for path in sorted(Path(ops.__file__).parent.rglob("*.py")):
        source.update(path.read_bytes())
    return {
        "device": f"{gpu.name} ({gpu.family})",
        "driver": gpu.driver,
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "sglang-xpu": sglang_xpu.__version__,
        "source": source.hexdigest()[:16],
        "tiles": tiles.adopted(),
        "providers": {dist.name: dist.version for _, dist in providers._manager().list_plugin_distinfo()},
    }


class Saved:
    def __init__(self) -> None:
        self._head = {"format": FORMAT, "circumstances": circumstances()}
        self.key = hashlib.sha256(json.dumps(self._head, sort_keys=True).encode()).hexdigest()[:16]
        self.path = settings.cache_dir() / f"selfcheck-{self.key}.json"

    def read(self, quietly: bool = False) -> Failures:
        try:
            return _parse(json.loads(self.path.read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, LookupError, TypeError) as error:
            if not quietly:
                logger.warning("sglang-xpu: ignoring %s, which cannot be read (%r).", self.path, error)
            return {}

    def add(self, failures: Failures) -> None:
        """Needs no lock: the file is replaced whole, and what a race between ranks drops is only checked again."""
        rows = [trial._asdict() | {"failure": why} for trial, why in (self.read(quietly=True) | failures).items()]
        try:
            write_json(self.path, self._head | {"outcomes": rows})
        except OSError as error:
            logger.warning(
                "sglang-xpu: cannot save the self-check (%s), so it runs at every start. "
                "Set XDG_CACHE_HOME to a folder that can be written.",
                error,
            )


def _parse(content: Any) -> Failures:
    if content["format"] != FORMAT:
        raise ValueError(f"its format is {content['format']}, not {FORMAT}")
    failures = {Trial(*(row[field] for field in Trial._fields)): row["failure"] for row in content["outcomes"]}
    if not all(why is None or (why and isinstance(why, str)) for why in failures.values()):
        raise ValueError("a failure is neither null nor a reason")
    return failures
