"""Loads a model's kernels before it serves. The batch decides which kernel runs, so no one request loads them all."""

from sglang_xpu import ops, providers
from sglang_xpu.ops.core import launch
from sglang_xpu.ops.core.cases import Maker
from sglang_xpu.ops.core.spec import Specs


def launches(specs: Specs) -> list[launch.Launch]:
    """Returns a launch of every kernel variant that these layers need, on meta tensors. Variants may repeat."""
    found: list[launch.Launch] = []
    with launch.intercept(found.append):
        for op in ops.declared().values():
            for case in op.checked_cases(specs):
                if providers.choice(op.name).provider == "triton":
                    op.triton(**case.build(Maker("meta", case.dtype)))
    return found


def load_kernels(specs: Specs) -> None:
    """Compiles and loads our Triton kernels for these layers, without launching them."""
    for each in launches(specs):
        each.load()
