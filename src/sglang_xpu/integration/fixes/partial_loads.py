"""A load of an adapter that fails on some ranks fails on all of them, and leaves nothing behind.

SGLang answers for the first stage of a pipeline alone, and stops the server if a later one fails. And where only some
ranks have loaded an adapter, they keep it, and its name cannot be used again.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from sglang_xpu.integration.core.feature import Feature
from sglang_xpu.integration.core.seam import Seam, relies_on
from sglang_xpu.integration.features import lora

FEATURE = Feature("loads of adapters that fail on all ranks or none", lora.wanted, lora.WAY_OUT, found_in=("1.0.1",))


def _is_pipelined_load(scheduler: Any, request: Any) -> bool:
    from sglang.srt.managers.io_struct import LoadLoRAAdapterFromTensorsReqInput, LoadLoRAAdapterReqInput

    is_load = isinstance(request, LoadLoRAAdapterReqInput | LoadLoRAAdapterFromTensorsReqInput)
    return is_load and scheduler.pp_group.world_size > 1


def _survive(run: Callable[..., Any], scheduler: Any, update: Callable[..., Any], request: Any) -> Any:
    from sglang.srt.managers.io_struct import LoRAUpdateOutput

    try:
        return run(scheduler, update, request)
    except RuntimeError as error:
        if scheduler.pp_group.is_first_rank or not _is_pipelined_load(scheduler, request):
            raise
        return LoRAUpdateOutput(success=False, error_message=str(error))


def _hold(send: Callable[..., None], scheduler: Any, output: Any, request: Any) -> None:
    """Verdicts go through the group's store: a stage that waited for another could stall a busy pipeline."""
    if not _is_pipelined_load(scheduler, request):
        send(scheduler, output, request)
    elif scheduler.pp_group.is_first_rank:
        vars(scheduler).setdefault("xpu_held_loads", []).append((send, output, request))
    else:
        verdict = "" if output.success else output.error_message or "It failed on a later stage."
        _store(scheduler).set(_key(request, scheduler.pp_group.rank_in_group), verdict)


def _answer(result: None, scheduler: Any, recv_reqs: Any) -> None:
    while held := getattr(scheduler, "xpu_held_loads", None):
        (send, output, request), store = held[0], _store(scheduler)
        keys = [_key(request, stage) for stage in range(1, scheduler.pp_group.world_size)]
        if not store.check(keys):
            return
        verdicts = [store.get(key).decode() for key in keys]
        for key in keys:
            store.delete_key(key)
        if output.success and any(verdicts):
            output.success, output.error_message = False, next(filter(None, verdicts))
        if not all(verdicts):  # this tells SGLang that some rank holds the adapter
            output.loaded_adapters = {request.lora_name: request.to_ref().lora_path} | (output.loaded_adapters or {})
        del held[0]
        send(scheduler, output, request)


def _store(scheduler: Any) -> Any:
    return scheduler.pp_group.cpu_group.get_group_store()


def _key(request: Any, stage: int) -> str:
    return f"sglang-xpu/adapter/{request.lora_id}/{stage}"


async def _undo(loading: Awaitable[Any], manager: Any, request: Any, *, lora_path: str) -> Any:
    from sglang.srt.managers.io_struct import UnloadLoRAAdapterReqInput

    result, name = await loading, request.lora_name
    if not result.success and name in manager.pending_lora_unloads:
        undone = await manager._unload_lora_adapter_locked(UnloadLoRAAdapterReqInput(lora_name=name))
        result.loaded_adapters = undone.loaded_adapters
    return result


SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
MANAGER = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
UNTIL = "SGLang gathers a load's verdict from every stage, and undoes a load that some rank refuses."
SEAMS = (
    Seam(
        f"{SCHEDULER}._run_lora_update",
        "self, update, recv_req",
        "around",
        reason="A refusal on a later stage would stop the server.",
        until=UNTIL,
        hook=_survive,
        body="685614cfee",
    ),
    Seam(
        f"{SCHEDULER}.send_control_output",
        "self, output, recv_req",
        "around",
        reason="The first stage would report success before the others have tried.",
        until=UNTIL,
        hook=_hold,
    ),
    Seam(
        f"{SCHEDULER}.process_input_requests",
        "self, recv_reqs",
        "after",
        reason="Answers a load once every stage has given its verdict.",
        until=UNTIL,
        hook=_answer,
    ),
    Seam(
        f"{MANAGER}._load_lora_adapter_locked",
        "self, obj, lora_path",
        "after",
        reason="The ranks that accepted a refused adapter would keep it, and its name.",
        until=UNTIL,
        hook=_undo,
    ),
    relies_on(f"{MANAGER}._unload_lora_adapter_locked", "self, obj", "Undoes such a load."),
)
