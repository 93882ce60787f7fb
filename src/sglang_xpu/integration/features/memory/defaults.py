"""Sizes the prefill chunk, the running requests and the reserve. A flag that the user gave stays, and is counted."""

import logging
from typing import Any

import torch
from sglang.srt.arg_groups.overrides import caller_supplied, declare_resolution, model_config_of, resolved_view
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_parallel, get_schedule
from sglang.srt.utils.device import get_device_memory_capacity

from sglang_xpu import settings
from sglang_xpu.integration.core.feature import Launch
from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.integration.features.memory.budget import GIB, MIB, SLOT_BYTES, SLOTS_SHARE, Needs

logger = logging.getLogger(__name__)


def _card() -> int | None:
    """Its memory, or None where that is the CPU's too, so that SGLang's more careful defaults stay."""
    kind = settings.device_kind()
    if kind == "xpu" and getattr(torch.xpu.get_device_properties(0), "is_integrated_gpu", False):
        return None
    return int(get_device_memory_capacity(kind) * MIB)


def resolve_arguments(launch: Launch) -> None:
    if (card := _card()) and not caller_supplied(launch.args, "chunked_prefill_size"):
        launch.args.chunked_prefill_size = Needs.of(launch.model, launch.args.tp_size).chunk(card)


def _reserve(result: None, server_args: Any) -> None:
    flags, model = resolved_view(server_args), model_config_of(server_args)
    if caller_supplied(server_args, "mem_fraction_static") or flags.attn_dp_size > 1 or not (card := _card()):
        return
    needs, chunk, decode = Needs.of(model, flags.tp_size), flags.chunked_prefill_size, flags.cuda_graph_config.decode
    drafts = flags.speculative_num_draft_tokens or 1
    requests = flags.max_running_requests or needs.rows(card)
    logprob_rows = envs.SGLANG_LOGPROB_CHUNK_SIZE.get() if envs.SGLANG_LOGPROB_CHUNK_SIZE.is_set() else needs.rows(card)
    reserve = needs.reserve(
        tokens=chunk if chunk > 0 else flags.max_prefill_tokens,
        rows=max(requests * drafts, logprob_rows),
        requests=requests,
        graph_rows=0 if decode.backend == "disabled" else min(decode.max_bs, requests) * drafts,
    )
    reserve += int(SLOTS_SHARE * card)
    if flags.cuda_graph_config.prefill.backend != "disabled":
        reserve += needs.token * flags.cuda_graph_config.prefill.max_bs
    declare_resolution(server_args, "sglang-xpu", mem_fraction_static=round(max(1 - reserve / card, 0.05), 3))
    logger.info(
        "sglang-xpu: %.1f of %.1f GiB are kept for the driver and for running %d requests, with prefills of %d tokens.",
        reserve / GIB,
        card / GIB,
        requests,
        chunk if chunk > 0 else flags.max_prefill_tokens,
    )


def _rows(model: Any) -> int | None:
    return (card := _card()) and Needs.of(model, get_parallel().tp_size).rows(card)


def _limit_requests(most: int, configurator: Any, token_capacity: int) -> int:
    """Not through --max-running-requests, which SGLang would take for a promise, and size recurrent state by."""
    rows = _rows(configurator.model_config) if get_schedule().max_running_requests is None else None
    return min(most, rows) if rows else most


def _limit_slots(tokens: int, configurator: Any, token_capacity: int) -> int:
    """It binds only for a model whose cache takes very little for a token."""
    card = _card() if get_schedule().max_total_tokens is None else None
    return min(tokens, int(SLOTS_SHARE * card) // SLOT_BYTES) if card else tokens


def _limit_logprobs(runner: Any) -> None:
    if not envs.SGLANG_LOGPROB_CHUNK_SIZE.is_set() and (rows := _rows(runner.model_config)):
        envs.SGLANG_LOGPROB_CHUNK_SIZE.set(rows)


UNTIL = "SGLang sizes its reserve from the model."

SEAMS = (
    Seam(
        "sglang.srt.arg_groups.memory_hook.handle_mem_fraction_static",
        "server_args",
        "after",
        reason="SGLang keeps back 5.6 GiB of a 12 GiB card, whatever the model.",
        until=UNTIL,
        hook=_reserve,
    ),
    Seam(
        "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator.resolve_max_num_reqs",
        "self, token_capacity",
        "after",
        reason="SGLang runs 2,048 requests or more, whose logits and tables alone take several GiB.",
        until=UNTIL,
        hook=_limit_requests,
    ),
    Seam(
        "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator._apply_token_constraints",
        "self, token_capacity",
        "after",
        reason="SGLang has buffers as long as the cache, and does not count them.",
        until=UNTIL,
        hook=_limit_slots,
    ),
    Seam(
        "sglang.srt.model_executor.model_runner.ModelRunner.load_model",
        "self",
        "before",
        reason="SGLang works out a prompt's logprobs 2,048 rows at a time, which takes several GiB.",
        until=UNTIL,
        hook=_limit_logprobs,
    ),
)
