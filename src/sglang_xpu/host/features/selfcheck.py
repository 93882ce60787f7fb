"""Runs the self-check in each worker, once its model's sizes are known."""

from typing import Any

from sglang_xpu import ops
from sglang_xpu.host.lora_backend import XpuLoRABackend
from sglang_xpu.host.model_sizes import describe
from sglang_xpu.host.seam import Seam
from sglang_xpu.providers import selfcheck, tuned


def _check(result: None, runner: Any) -> None:
    lora = runner.lora_manager
    names = [name for name, op in ops.declared().items() if op.family != "lora"]
    if lora and isinstance(lora.lora_backend, XpuLoRABackend):
        names += ["lora.linear", *(["lora.embedding"] if lora.embed_tokens_module else [])]
    model = describe(runner)
    if not runner.is_draft_worker:  # it shares a process, and so its tiles, with a model that is already checked
        tuned.apply(model)
    selfcheck.ensure(model, names)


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
