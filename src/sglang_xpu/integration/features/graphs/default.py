"""Turns decode graphs on where `evidence` allows and no flag chose, and off again if a check fails.

There are two checks: a subprocess captures and replays a small graph, and then `replay_check` compares the real
model's replays with eager steps, as `speculation_check` does for the steps of speculation. The seams here apply all or
none. Graphs that a flag turned on are not checked.
"""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolved_view
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, with_phase
from sglang.srt.model_executor.model_runner_components.cuda_graph_setup import GraphCapture
from sglang.srt.runtime_context import get_context, get_exec

from sglang_xpu import settings
from sglang_xpu.errors import brief
from sglang_xpu.integration.core.seam import UNTIL_STABLE_API, Seam
from sglang_xpu.integration.features.graphs import evidence, replay_check, speculation_check
from sglang_xpu.providers.selfcheck import record, replay
from sglang_xpu.providers.selfcheck.record import Failed

logger = logging.getLogger(__name__)

FLAG = "--cuda-graph-backend-decode"


def _set_by_flag(server_args: Any) -> bool:
    return (Phase.DECODE, "backend") in server_args._cuda_graph_config_locked


def _resolve_default(server_args: Any, sglang_default: Callable[[Any], None]) -> None:
    sglang_default(server_args)
    flags = resolved_view(server_args)
    if _set_by_flag(server_args):
        backend = flags.cuda_graph_config.decode.backend
        logger.info("sglang-xpu: decode graphs are %s, as the flags say.", backend)
        if backend != Backend.DISABLED and flags.tp_size > 1:
            logger.warning("sglang-xpu: %s", evidence.TP_WARNING)
    elif why := evidence.why_not_default(flags, model_config_of(server_args)):
        level = logging.WARNING if isinstance(why, evidence.Fixable) else logging.INFO
        logger.log(level, "sglang-xpu: decode runs eagerly, because %s. `%s full` turns graphs on.", why, FLAG)
    else:
        graphs = with_phase(flags.cuda_graph_config, Phase.DECODE, backend=Backend.FULL)
        declare_resolution(server_args, "sglang-xpu", cuda_graph_config=graphs)


def _on_by_default(runner: Any) -> bool:
    backend = get_exec().graph.cuda_graph_config.decode.backend
    return backend != Backend.DISABLED and not _set_by_flag(runner.server_args)


def _fall_back_to_eager(runner: Any, why: str) -> None:
    if settings.strict():
        raise Failed(f"sglang-xpu: decode graphs failed their check: {why}. SGLANG_XPU_STRICT stops the launch.")
    logger.warning(
        "sglang-xpu: decode runs eagerly, which is several times slower, because graphs failed their check: %s. "
        "`%s full` turns them on regardless.%s",
        why,
        FLAG,
        " With `--speculative-algorithm none` they may pass." if runner.spec_algorithm.is_speculative() else "",
    )
    replay_check.turn_off_graphs(runner)
    graphs = with_phase(get_exec().graph.cuda_graph_config, Phase.DECODE, backend=Backend.DISABLED)
    get_context().override("sglang-xpu", cuda_graph_config=graphs)


def _capture_after_trial(capture: Callable[..., GraphCapture], *, model_runner: Any, **others: Any) -> GraphCapture:
    if not (model_runner.is_generation and _on_by_default(model_runner)):
        return capture(model_runner=model_runner, **others)
    if (why := replay.failure(model_runner.dtype)) is None:
        try:
            return capture(model_runner=model_runner, **others)
        except Exception as error:
            why = f"the capture raised {brief(error)}"
    _fall_back_to_eager(model_runner, why)
    return capture(model_runner=model_runner, **others)  # graphs are disabled, so this captures nothing


def capture_draft(capture: Callable[[Any], None], draft: Any) -> None:
    """Runs `capture(draft)`. If that fails, and no flag asked for graphs, it turns all graphs off."""
    runner = draft.target_worker.model_runner
    try:
        capture(draft)
    except Exception as error:
        if not _on_by_default(runner):
            raise
        _fall_back_to_eager(runner, f"the draft's capture raised {brief(error)}")
        capture(draft)  # graphs are disabled, so this drops those of the draft


def _check_replays(result: None, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    runner = scheduler.tp_worker.model_runner
    if not (_set_by_flag(runner.server_args) or _on_by_default(runner)):
        replay_check.turn_off_graphs(runner)  # if a draft's capture failed, the model's graphs would go unchecked
    if not runner.decode_cuda_graph_runner:
        if not _set_by_flag(runner.server_args):
            logger.info("sglang-xpu: this worker decodes eagerly.")
    elif _on_by_default(runner):
        failure = speculation_check.failure if scheduler.draft_worker else replay_check.failure
        if record.enabled and (why := failure(scheduler)):
            runner.decode_cuda_graph_runner.backend.cleanup()
            if scheduler.draft_worker:
                speculation_check.turn_off_draft_graphs(scheduler)
            _fall_back_to_eager(runner, why)
        else:
            logger.info(
                "sglang-xpu: decode runs in graphs, whose replays match eager steps. `%s disabled` turns them off.",
                FLAG,
            )


UNTIL = "Graphs are known to be right on Intel GPUs, and SGLang turns them on."

SEAMS = (
    Seam(
        "sglang.srt.arg_groups.resolution_hooks.register_resolution_hook",
        "name",
        "register",
        reason="On an XPU, SGLang turns decode graphs off, and a token then takes several times as long.",
        until=UNTIL,
        hook=lambda register: register("handle_xpu_backends")(_resolve_default),
    ),
    Seam(
        "sglang.srt.model_executor.model_runner_components.cuda_graph_setup.capture_decode_graph",
        "model_runner, prefill_runner",
        "around",
        reason="A subprocess captures first, so that a crash or a hang costs only a warning.",
        until=UNTIL,
        hook=_capture_after_trial,
    ),
    Seam(
        "sglang.srt.speculative.eagle_worker_v2.EagleDraftWorker._capture_cuda_graphs",
        "self",
        "around",
        reason="A draft that cannot be captured costs only a warning.",
        until=UNTIL,
        hook=capture_draft,
    ),
    Seam(
        "sglang.srt.managers.scheduler.Scheduler.__init__",
        None,
        "after",
        reason="Compares replays with eager steps, once the KV cache exists and before any request arrives.",
        until=UNTIL,
        hook=_check_replays,
    ),
    Seam(
        "sglang.srt.arg_groups.cuda_graph_hook.parse_cuda_graph_config",
        "server_args",
        "rely",
        reason="It sets ServerArgs._cuda_graph_config_locked, which says whether a flag chose the backend.",
        until=UNTIL_STABLE_API,
        digest="8d3b36ed02",
        private_attributes=("_cuda_graph_config_locked",),
    ),
)
