"""Runs the self-check and loads the kernels in each worker, once its model's sizes are known."""

from typing import Any

from sglang_xpu import ops
from sglang_xpu.host.model_sizes import describe
from sglang_xpu.host.seam import Seam
from sglang_xpu.providers import selfcheck, tuned, warm_up


def _check(result: None, runner: Any) -> None:
    model = describe(runner)
    if not runner.is_draft_worker:  # it shares a process, and so its tiles, with a model that is already checked
        tuned.apply(model)
    selfcheck.ensure(model, ops.declared())
    warm_up.load_kernels(model)


SEAMS = (
    Seam(
        "sglang.srt.model_executor.model_runner.ModelRunner._prepare_loaded_model",
        "self",
        "after",
        reason="Runs the self-check when the LoRA pool's rank is known, and the KV cache has not yet filled the GPU.",
        until="A platform is told when a model and its LoRA pool are ready.",
        hook=_check,
    ),
)
