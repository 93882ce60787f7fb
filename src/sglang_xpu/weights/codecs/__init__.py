"""The quantised formats. Each public module here defines one `Codec`, and `CODECS` finds it without a list."""

import importlib

from sglang_xpu import discovery
from sglang_xpu.weights.codec import Codec


def _defined_in(module: str) -> type[Codec]:
    members = vars(importlib.import_module(module)).values()
    classes = (member for member in members if isinstance(member, type) and member.__module__ == module)
    (codec,) = (each for each in classes if issubclass(each, Codec))
    return codec


CODECS = {codec.name: codec for codec in map(_defined_in, discovery.submodules(__name__))}
