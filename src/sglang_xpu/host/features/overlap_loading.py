"""With --enable-lora-overlap-loading, a copy into a slot waits for the work that still uses the slot.

SGLang starts it at once. The batch in flight may be reading the evicted adapter, and the zeroing that follows an
unload may land on top of the new one.
"""

from typing import Any

from sglang_xpu.host.seam import Seam

UNTIL = "The loader orders its stream after the others."


def _note_forward_stream(result: None, scheduler: Any) -> None:
    if scheduler.enable_lora_overlap_loading:
        scheduler.lora_overlap_loader.forward_stream = scheduler.tp_worker.model_runner.forward_stream


def _wait_for_users(loader: Any, lora_id: str | None, running_loras: set[str | None]) -> None:
    if loader.lora_manager.validate_lora_batch({lora_id, *running_loras, *loader.lora_to_overlap_load_event}):
        loader.load_stream.wait_stream(loader.forward_stream)
        loader.load_stream.wait_stream(loader.device_module.current_stream())


SEAMS = (
    Seam(
        "sglang.srt.managers.scheduler.Scheduler.init_lora_overlap_loader",
        "self",
        "after",
        reason="Tells the loader which stream runs the model.",
        until=UNTIL,
        hook=_note_forward_stream,
    ),
    Seam(
        "sglang.srt.lora.lora_overlap_loader.LoRAOverlapLoader._try_start_overlap_load",
        "self, lora_id, running_loras",
        "before",
        reason="The copy would race with earlier readers and writers of its slot.",
        until=UNTIL,
        hook=_wait_for_users,
    ),
)
