"""Loads a model's kernels before it serves. Which one runs depends on the batch, so no one request would reach all."""

from sglang_xpu import ops, providers
from sglang_xpu.ops import launch
from sglang_xpu.ops.models import Model
from sglang_xpu.ops.spec import Maker


def load_kernels(model: Model) -> None:
    """Launches nothing. After a self-check, on this start or an earlier one, all come from Triton's cache."""
    with launch.intercept(launch.Launch.load):
        for op in ops.declared().values():
            for case in op.shapes(model):
                if providers.choice(op.name).provider == "triton":
                    op.triton(**case.build(Maker("meta", case.dtype)))
