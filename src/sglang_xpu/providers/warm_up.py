"""Loads a model's kernels before it serves. The batch decides which kernel runs, so no one request loads them all."""

from collections.abc import Iterable

from sglang_xpu import ops, providers
from sglang_xpu.ops.core import launch
from sglang_xpu.ops.core.cases import Maker
from sglang_xpu.ops.core.spec import Specs


def triton_ops(specs: Specs) -> list[str]:
    """Returns the ops that these layers call and our Triton kernels serve."""
    called = (name for name, op in ops.declared().items() if op.checked_cases(specs))
    return [name for name in called if "triton" in providers.serving(name)]


def launches(specs: Specs, names: Iterable[str]) -> list[launch.Launch]:
    """Returns a launch of every kernel variant that these ops need, on meta tensors. Variants may repeat."""
    found: list[launch.Launch] = []
    with launch.intercept(found.append):
        for op in (ops.declared()[name] for name in names):
            for case in op.checked_cases(specs):
                op.triton(**case.build(Maker("meta", case.dtype)))
    return found


def load_kernels(specs: Specs) -> None:
    """Compiles and loads our Triton kernels for these layers, without launching them."""
    for each in launches(specs, triton_ops(specs)):
        each.load()
