"""The quantised formats. Each public module here defines a `Codec`, or a few alike, and `CODECS` finds them."""

import importlib

from sglang_xpu import discovery
from sglang_xpu.weights.codec import Codec


def _defined_in(module: str) -> list[type[Codec]]:
    members = vars(importlib.import_module(module)).values()
    classes = (member for member in members if isinstance(member, type) and member.__module__ == module)
    return [cls for cls in classes if issubclass(cls, Codec) and "name" in vars(cls)]


CODECS = {codec.name: codec for module in discovery.submodules(__name__) for codec in _defined_in(module)}
