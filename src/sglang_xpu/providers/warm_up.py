"""Loads a model's kernels before it serves. Which one runs depends on the batch, so no one request would reach all."""

from sglang_xpu import ops, providers
from sglang_xpu.ops.core import launch
from sglang_xpu.ops.core.cases import Maker
from sglang_xpu.ops.core.spec import Specs


def load_kernels(specs: Specs) -> None:
    """Launches nothing. Triton's cache holds each kernel's SPIR-V; the machine code is for the driver to cache."""
    with launch.intercept(launch.Launch.load):
        for op in ops.declared().values():
            for case in op.checked_cases(specs):
                if providers.choice(op.name).provider == "triton":
                    op.triton(**case.build(Maker("meta", case.dtype)))
