"""Tensors in, tensors out. Each folder is a family of ops, and exports their declarations as `OPS`."""

import functools
import importlib
from pathlib import Path

from sglang_xpu.ops.spec import Op


@functools.cache
def declared() -> dict[str, Op]:
    """Every op, by name."""
    families = sorted(path.parent.name for path in Path(__file__).parent.glob("*/__init__.py"))
    return {op.name: op for family in families for op in importlib.import_module(f"{__name__}.{family}").OPS}
