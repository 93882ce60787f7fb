"""Longrope has two tables: one for a sequence that fits the original length, and one for all of a longer sequence.

SGLang picks one for the whole batch. Here each request has its own. One table holds the short rows, then the long rows
from the original length on, and then the first long rows, to which a long request's prefill is pointed. Long requests
have their own prefixes in the radix cache. One that outgrows the original length starts again, as in transformers.
"""

import functools
from typing import Any

import torch
from sglang.srt.layers.rotary_embedding.base import RotaryEmbedding
from sglang.srt.layers.rotary_embedding.rope_variant import Phi3LongRoPEScaledRotaryEmbedding
from sglang.srt.managers.schedule_batch import retract_all

from sglang_xpu.integration.core.feature import Launch
from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.integration.fixes.rope.reference import Turns

LONG = "|longrope"  # the end of a long request's key in the radix cache
SPARE_ROWS = 1024  # for drafts past the context's end


@functools.cache
def _switch(model_config: Any) -> int | None:
    """The length past which the table changes, if it can."""
    rope = getattr(model_config.hf_text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope" or model_config.is_draft_model:
        return None
    alike = all(rope.get(f"short_{name}") == rope.get(f"long_{name}") for name in ("factor", "mscale"))
    original = rope["original_max_position_embeddings"]
    return None if alike or model_config.context_len <= original else original


def resolve_arguments(launch: Launch) -> None:
    args, original = launch.args, _switch(launch.model)
    if original and (args.speculative_algorithm or args.disaggregation_mode != "null"):
        raise ValueError(
            f'sglang-xpu: this model\'s rope_type is "longrope", which changes past {original} tokens. Speculation and '
            f"disaggregation cannot follow that. Leave them out, or pass --context-length {original}."
        )


def replace(places: list[tuple[Any, str, int]], model_config: Any, meant: Turns | None) -> None:
    """`meant` is transformers' short rope, whose scale counts unless the model has one for each table."""

    @functools.cache
    def joined(rope: Any) -> RotaryEmbedding:
        own_scales = meant is None or "short_mscale" in model_config.hf_text_config.rope_parameters
        plain = rope.base ** -(torch.arange(0, rope.rotary_dim, 2).float() / rope.rotary_dim)
        short, long = (
            Turns(plain / torch.tensor(factors), scale if own_scales or meant is None else meant.scale)
            for factors, scale in ((rope.short_factor, rope.short_mscale), (rope.long_factor, rope.long_mscale))
        )
        positions = torch.arange(model_config.context_len + SPARE_ROWS)
        first, rest = positions.tensor_split([rope.original_max_position_embeddings])
        table = torch.cat([short.table(first), long.table(rest), long.table(first)])
        made = RotaryEmbedding(rope.head_size, rope.rotary_dim, 1, rope.base, True, model_config.dtype)
        made.cos_sin_cache = table.to(rope.short_cos_sin_cache.device)
        return made

    for block, name, _ in places:
        if isinstance(rope := getattr(block, name), Phi3LongRoPEScaledRotaryEmbedding):
            setattr(block, name, joined(rope))


def _is_long(request: Any) -> bool:
    return (request.extra_key or "").endswith(LONG)


def _make_long(request: Any) -> None:
    if not _is_long(request):
        request.extra_key = (request.extra_key or "") + LONG


def _sort(scheduler: Any, req: Any, *args: Any, **kwargs: Any) -> None:
    if (original := _switch(scheduler.model_config)) and req.seqlen > original:
        _make_long(req)


def _start_again(scheduler: Any, batch: Any) -> None:
    if not (original := _switch(scheduler.model_config)):
        return
    if grown := [each for each in batch.reqs if each.seqlen > original and not (_is_long(each) or each.finished())]:
        lost = retract_all(reqs=grown, request_retirer=scheduler.request_retirer)
        batch.filter_batch(reqs_to_exclude=grown)
        batch.batch_is_full = False
        for request in grown:
            if request in lost:
                scheduler.request_retirer.abort_retracted(request, reason=request.to_finish)
            else:
                _make_long(request)
                scheduler._add_request_to_queue(request, is_retracted=True)


def _point(forward: Any, cls: type, batch: Any, model_runner: Any, **others: Any) -> None:
    config = model_runner.model_config
    if (original := _switch(config)) and forward.forward_mode.is_extend() and any(map(_is_long, batch.reqs)):
        long = torch.tensor(list(map(_is_long, batch.reqs))).repeat_interleave(torch.tensor(batch.extend_lens))
        moved = long.to(forward.positions.device) & (forward.positions < original)
        forward.positions = forward.positions + moved * (config.context_len + SPARE_ROWS)


UNTIL = "SGLang chooses longrope's table for each request."
_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"

SEAMS = (
    Seam(
        f"{_SCHEDULER}._add_request_to_queue",
        "self, req, is_retracted",
        "before",
        reason="A long request must not take a prefix whose keys were turned by the short table.",
        until=UNTIL,
        hook=_sort,
    ),
    Seam(
        f"{_SCHEDULER}.update_running_batch",
        "self, batch",
        "before",
        reason="A request that outgrows the original length needs all of its keys again.",
        until=UNTIL,
        hook=_start_again,
    ),
    Seam(
        "sglang.srt.model_executor.forward_batch_info.ForwardBatch.init_new",
        None,
        "after",
        reason="Points a long request's first tokens to the long table.",
        until=UNTIL,
        hook=_point,
    ),
)
