"""Tensors in, tensors out. Each folder but `core` is a family of ops, and each has the same files:

__init__.py   `OPS`, the declarations
spec.py       the record of one layer, and `EXAMPLES` of it from real models
reference.py  the maths in plain torch
fallback.py   vectorised torch, which serves where the kernels cannot
kernels.py    Triton
cases.py      the inputs on which those three must agree
layout.py     only if callers need it: how the tensors lie

`fallback` and `kernels` are folders where one file would be too long.
"""

import functools
import importlib

from sglang_xpu import discovery
from sglang_xpu.ops.core.op import Op
from sglang_xpu.ops.core.spec import Specs


def _families() -> list[str]:
    return [name for name in discovery.submodules(__name__) if name != f"{__name__}.core"]


@functools.cache
def declared() -> dict[str, Op]:
    """Every op, by name."""
    return {op.name: op for family in _families() for op in importlib.import_module(family).OPS}


def examples() -> dict[str, Specs]:
    """The layers of some real models, by the model's name."""
    found: dict[str, Specs] = {}
    for family in _families():
        for model, specs in importlib.import_module(f"{family}.spec").EXAMPLES.items():
            found[model] = (*found.get(model, ()), *specs)
    return found
