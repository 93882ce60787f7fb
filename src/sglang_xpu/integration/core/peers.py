"""SGLang's own kernels behind our ops' arguments, to be timed beside them. A feature lists them in `peers()`."""

import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from sglang_xpu.integration.core import feature
from sglang_xpu.integration.core.unit import Unit

logger = logging.getLogger(__name__)

Call = Callable[[], Any]


class Peer(NamedTuple):
    op: str
    name: str
    # Takes the op's arguments and does what the engine would have done before. None if the case is not for this peer.
    prepare: Callable[..., Call | None]
    graphs: bool = True  # false if it waits for the device


@functools.cache
def _all() -> list[Peer]:
    found: list[Peer] = []
    for module in feature.modules_named("peers"):
        name = module.rpartition(".")[0]
        unit = Unit(name, feature.catalogue()[name]).load([module])
        if unit.sound:
            found += unit.modules[0].peers()
        for target, problem in unit.problems.items():
            logger.warning(
                "sglang-xpu: SGLang's kernels for %s are not timed. %s: %s", unit.feature.title, target, problem
            )
    return found


def of(op: str) -> list[Peer]:
    return [peer for peer in _all() if peer.op == op]
