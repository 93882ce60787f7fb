"""SGLang's own kernels behind our ops' arguments, to be timed beside them. Each module here exports `peers()`."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from sglang_xpu import discovery

Call = Callable[[], Any]


class Peer(NamedTuple):
    op: str
    name: str
    # Takes the op's arguments and does what the engine would have done before. None if the case is not for this peer.
    prepare: Callable[..., Call | None]
    graphs: bool = True  # false if it waits for the device


@functools.cache
def _all() -> list[Peer]:
    return [peer for name in discovery.submodules(__name__) for peer in importlib.import_module(name).peers()]


def of(op: str) -> list[Peer]:
    return [peer for peer in _all() if peer.op == op]
