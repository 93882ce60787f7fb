"""Chooses the prefill chunk size, the limit on running requests, and the memory to keep free of the KV cache.

A value that the user gave in a flag is kept, and the other defaults allow for it.
"""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.arg_groups.overrides import caller_supplied, declare_resolution, model_config_of, resolved_view
from sglang.srt.environ import envs
from sglang.srt.platforms import xpu
from sglang.srt.runtime_context import get_parallel, get_schedule
from sglang.srt.utils.device import get_device_memory_capacity

from sglang_xpu import settings
from sglang_xpu.integration.core import visibility
from sglang_xpu.integration.core.feature import Launch
from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.integration.features.memory import available, budget
from sglang_xpu.integration.features.memory.budget import GIB, MIB, SLOT_BYTES, SLOTS_SHARE, MemoryNeeds

logger = logging.getLogger(__name__)


def _total_bytes() -> int:
    if settings.device_kind() == "xpu":
        return torch.xpu.get_device_properties(torch.xpu.current_device()).total_memory
    return int(get_device_memory_capacity(settings.device_kind()) * MIB)


def _gpus_used(flags: Any) -> list[int]:
    """Returns the indices of this launch's GPUs. It skips absent ones, which `sglang-xpu check` may name."""
    return [card for group in visibility.groups(flags) for card in group if card < torch.xpu.device_count()] or [0]


def _smallest_memory(flags: Any) -> tuple[int, int]:
    """Returns the least free and total bytes of this launch's GPUs. Off an XPU or across nodes, both are the total."""
    if settings.device_kind() != "xpu":
        return _total_bytes(), _total_bytes()
    free, total = map(min, zip(*map(xpu.query_xpu_memory_info, _gpus_used(flags)), strict=True))
    return total if flags.nnodes > 1 else max(free, 1), total  # every node must arrive at the same defaults


def _on_the_first_card(handle: Callable[[Any], None], server_args: Any) -> None:
    if settings.device_kind() != "xpu":
        return handle(server_args)
    with torch.xpu.device(_gpus_used(resolved_view(server_args))[0]):
        return handle(server_args)


def resolve_arguments(launch: Launch) -> None:
    if not caller_supplied(launch.args, "chunked_prefill_size"):
        _, total = _smallest_memory(launch.args)
        launch.args.chunked_prefill_size = MemoryNeeds.of(launch.model, launch.args.tp_size).chunk_size(total)


def _set_limits(result: None, server_args: Any) -> None:
    """Runs once SGLang has chosen the number of draft tokens, on which both limits depend."""
    flags = resolved_view(server_args)
    if flags.speculative_algorithm and not caller_supplied(server_args, "max_running_requests"):
        needs, (_, total) = MemoryNeeds.of(model_config_of(server_args), flags.tp_size), _smallest_memory(flags)
        fitting = needs.max_speculating_requests(total, flags.speculative_num_draft_tokens or 1)
        requests = min(fitting, flags.max_running_requests or fitting)
        declare_resolution(server_args, "sglang-xpu", max_running_requests=requests)
    _set_mem_fraction(server_args)


def _set_mem_fraction(server_args: Any) -> None:
    """Sets --mem-fraction-static so that what serving needs beyond the weights and the KV cache stays free."""
    flags, model = resolved_view(server_args), model_config_of(server_args)
    if caller_supplied(server_args, "mem_fraction_static") or flags.attn_dp_size > 1:
        return
    free, total = _smallest_memory(flags)
    needs = MemoryNeeds.of(model, flags.tp_size)
    chunk, decode = flags.chunked_prefill_size, flags.cuda_graph_config.decode
    draft_tokens = (flags.speculative_algorithm and flags.speculative_num_draft_tokens) or 1
    requests = flags.max_running_requests or needs.max_logit_rows(total)
    logprob_chunk = envs.SGLANG_LOGPROB_CHUNK_SIZE
    logprob_rows = logprob_chunk.get() if logprob_chunk.is_set() else needs.max_logit_rows(total)
    reserve = needs.reserve(
        tokens=chunk if chunk > 0 else flags.max_prefill_tokens,
        rows=max(requests * draft_tokens, logprob_rows),
        requests=requests,
        graph_rows=0 if decode.backend == "disabled" else min(decode.max_bs, requests) * draft_tokens,
    )
    reserve += int(SLOTS_SHARE * total)
    if flags.cuda_graph_config.prefill.backend != "disabled":
        reserve += needs.per_token * flags.cuda_graph_config.prefill.max_bs  # a prefill graph's max_bs is in tokens
    # SGLang applies the fraction to what is free, and not to the whole card.
    declare_resolution(server_args, "sglang-xpu", mem_fraction_static=round(max(1 - reserve / free, 0.05), 3))
    logger.info(
        "sglang-xpu: %.1f of the card's %.1f GiB are free. %.1f are kept for the driver and for running %d requests, "
        "with prefills of %d tokens.",
        free / GIB,
        total / GIB,
        reserve / GIB,
        requests,
        chunk if chunk > 0 else flags.max_prefill_tokens,
    )


def _max_logit_rows(model: Any) -> int:
    return MemoryNeeds.of(model, get_parallel().tp_size).max_logit_rows(_total_bytes())


def _limit_requests(limit: int, configurator: Any, token_capacity: int) -> int:
    """Caps running requests here, because given --max-running-requests, SGLang allocates recurrent state for each."""
    if get_schedule().max_running_requests is not None:
        return limit
    return min(limit, _max_logit_rows(configurator.model_config))


def _limit_slots(tokens: int, configurator: Any, token_capacity: int) -> int:
    """Caps the KV cache's tokens, to bound per-slot buffers. It binds only below 16 kB of KV cache per token."""
    if get_schedule().max_total_tokens is not None:
        return tokens
    return min(tokens, int(SLOTS_SHARE * _total_bytes()) // SLOT_BYTES)


def _max_cache_bytes(configurator: Any) -> float:
    """Limits only an integrated GPU's KV cache, which would fill main memory, and only if no flag sizes the cache."""
    integrated = settings.device_kind() == "xpu" and available.is_integrated(torch.xpu.current_device())
    sizing_flags = "mem_fraction_static", "max_total_tokens", "max_mamba_cache_size"
    if integrated and not any(caller_supplied(configurator.server_args, flag) for flag in sizing_flags):
        return budget.INTEGRATED_CACHE_SHARE * _total_bytes()
    return math.inf


def _limit_recurrent_state(configurator: Any, total_rest_memory: float) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return (configurator, min(total_rest_memory, _max_cache_bytes(configurator) / GIB)), {}


def _limit_cache(original: Callable[..., Any], configurator: Any, budget_bytes: int, **options: Any) -> Any:
    return original(configurator, int(min(budget_bytes, _max_cache_bytes(configurator))), **options)


def _limit_logprob_chunk(runner: Any) -> None:
    if not envs.SGLANG_LOGPROB_CHUNK_SIZE.is_set():
        envs.SGLANG_LOGPROB_CHUNK_SIZE.set(_max_logit_rows(runner.model_config))


UNTIL = "SGLang sizes its reserve from the model."
UNTIL_INTEGRATED = "SGLang leaves main memory to the rest of the machine on an integrated GPU."

SEAMS = (
    Seam(
        "sglang.srt.arg_groups.memory_hook.handle_gpu_memory_settings",
        "server_args",
        "around",
        reason="SGLang chooses the graphs' batch sizes by the memory of card 0, whatever --base-gpu-id is.",
        until="SGLang asks the card that it will use.",
        hook=_on_the_first_card,
    ),
    Seam(
        "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator._handle_max_mamba_cache",
        "self, total_rest_memory",
        "before",
        reason="On an integrated GPU, recurrent states and the KV cache share one limit.",
        until=UNTIL_INTEGRATED,
        hook=_limit_recurrent_state,
    ),
    Seam(
        "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator.config_from_budget",
        "self, budget_bytes, cap_tokens",
        "around",
        reason="An integrated GPU reports most of main memory as its own, and SGLang fills it with cache.",
        until=UNTIL_INTEGRATED,
        hook=_limit_cache,
    ),
    Seam(
        "sglang.srt.arg_groups.speculative_hook.handle_speculative_decoding",
        "server_args",
        "after",
        reason="SGLang reserves 5.6 GiB of a 12 GiB card, and lets 48 requests speculate, whatever the model.",
        until=UNTIL,
        hook=_set_limits,
    ),
    Seam(
        "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator.resolve_max_num_reqs",
        "self, token_capacity",
        "after",
        reason="SGLang runs 2,048 requests or more, whose logits and page tables alone take several GiB.",
        until=UNTIL,
        hook=_limit_requests,
    ),
    Seam(
        "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator._apply_token_constraints",
        "self, token_capacity",
        "after",
        reason="SGLang has buffers with an entry per KV cache slot, and does not count their memory.",
        until=UNTIL,
        hook=_limit_slots,
    ),
    Seam(
        "sglang.srt.model_executor.model_runner.ModelRunner.load_model",
        "self",
        "before",
        reason="SGLang computes a prompt's logprobs 2,048 rows at a time, which takes several GiB.",
        until=UNTIL,
        hook=_limit_logprob_chunk,
    ),
)
