"""The diffusion seams, applied all together or not at all."""

import logging
from collections import defaultdict
from typing import Any, ClassVar

from sglang.srt.plugins.hook_registry import HookRegistry

from sglang_xpu import __version__
from sglang_xpu.host import ledger
from sglang_xpu.host.diffusion import features

logger = logging.getLogger("sglang_xpu")


class Registry(HookRegistry):
    """Our own. The shared one is applied after we return, where a failure is only logged and we could not stop."""

    _hooks: ClassVar[dict[str, list[Any]]] = defaultdict(list)
    _patched: ClassVar[set[str]] = set()


def apply() -> None:
    book = ledger.survey(features.__name__)
    ledger.apply(book, Registry)
    Registry.apply_hooks()
    ledger.in_place(book, Registry)
    logger.info("sglang-xpu %s is active for diffusion.", __version__)
