"""Applies the diffusion runtime's features."""

import functools
import logging
from collections import defaultdict
from typing import Any, ClassVar

from sglang.srt.plugins.hook_registry import HookRegistry

from sglang_xpu import __version__
from sglang_xpu.integration.core import feature
from sglang_xpu.integration.core.ledger import Ledger

logger = logging.getLogger("sglang_xpu")


class Registry(HookRegistry):
    """Our own. The shared one is applied after we return, where a failure is only logged and we could not stop."""

    _hooks: ClassVar[dict[str, list[Any]]] = defaultdict(list)
    _patched: ClassVar[set[str]] = set()


@functools.cache
def apply() -> Ledger:
    """Which features a launch needs is not known yet. `features.startup` stops one that needs a broken feature."""
    features = Ledger(feature.DIFFUSION, Registry)
    features.apply()
    Registry.apply_hooks()
    logger.info("sglang-xpu %s is active for diffusion.", __version__)
    return features
