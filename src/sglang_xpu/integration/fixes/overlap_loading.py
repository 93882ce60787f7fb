"""Mends two faults of --enable-lora-overlap-loading.

SGLang starts a copy at once. The batch in flight may be reading the evicted adapter, and the zeroing that follows an
unload may land on top of the new one.

And an adapter may be evicted as soon as it has arrived, before its request's next turn. With more adapters waiting
than there are slots, each then evicts another and none is ever served.
"""

from collections.abc import Callable
from typing import Any

from sglang_xpu.integration.core.feature import Feature
from sglang_xpu.integration.core.seam import Seam

FEATURE = Feature(
    "overlap loading that is free of races",
    lambda launch: bool(launch.args.enable_lora_overlap_loading),
    "Leave out --enable-lora-overlap-loading.",
    found_in=("1.0.1",),
)

LOADER = "sglang.srt.lora.lora_overlap_loader.LoRAOverlapLoader"
UNTIL = "The loader orders its stream after the others, and keeps a slot until its request has had a turn."

Uid = str | None  # None is the base model


def _introduce(result: None, scheduler: Any) -> None:
    if scheduler.enable_lora_overlap_loading:
        scheduler.lora_overlap_loader.scheduler = scheduler
        scheduler.lora_overlap_loader.unclaimed = set()


def _start(start: Callable[..., bool], loader: Any, lora_id: Uid, running_loras: set[Uid]) -> bool:
    waiting = loader.scheduler.waiting_queue
    loader.unclaimed = {uid for uid in loader.unclaimed if any(request.lora_id == uid for request in waiting)}
    kept = running_loras | loader.unclaimed
    if not loader.lora_manager.validate_lora_batch({lora_id, *kept, *loader.lora_to_overlap_load_event}):
        return False
    loader.load_stream.wait_stream(loader.scheduler.forward_stream)
    loader.load_stream.wait_stream(loader.device_module.current_stream())
    loader.unclaimed.add(lora_id)
    return start(loader, lora_id, kept)


def _claim(loaded: bool, loader: Any, lora_id: Uid, running_loras: set[Uid]) -> None:
    if loaded:
        loader.unclaimed.discard(lora_id)


SEAMS = (
    Seam(
        "sglang.srt.managers.scheduler.Scheduler.init_lora_overlap_loader",
        "self",
        "after",
        reason="Lets the loader see the model's stream and the queue.",
        until=UNTIL,
        hook=_introduce,
    ),
    Seam(
        f"{LOADER}._try_start_overlap_load",
        "self, lora_id, running_loras",
        "around",
        reason="The copy would race with earlier users of its slot, or evict an adapter that has just arrived.",
        until=UNTIL,
        hook=_start,
    ),
    Seam(
        f"{LOADER}.try_overlap_load_lora",
        "self, lora_id, running_loras",
        "after",
        reason="Notes that an adapter's request has had its turn.",
        until=UNTIL,
        hook=_claim,
    ),
)
