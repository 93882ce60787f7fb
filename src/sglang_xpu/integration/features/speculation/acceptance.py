"""Warns, once, if the model accepts none of the drafts for a long time. Answers are then right, but slow."""

import logging
from dataclasses import dataclass
from typing import Any

from sglang_xpu.integration.core.seam import Seam

logger = logging.getLogger(__name__)

PATIENCE = 256  # rounds, counted once for each request of a batch


@dataclass
class _Streak:
    rounds: int = 0  # since a draft was last accepted
    reported: bool = False


_streak = _Streak()


def _count_round(reporter: Any, bs: int, num_correct_drafts: int, *args: Any, **kwargs: Any) -> None:
    _streak.rounds = 0 if num_correct_drafts else _streak.rounds + bs
    if _streak.rounds >= PATIENCE and not _streak.reported:
        _streak.reported = True
        logger.warning(
            "sglang-xpu: the model accepted no draft in %d rounds, so speculation only slows it down. Check that the "
            "draft was made for this model, or launch with `--speculative-algorithm none`.",
            _streak.rounds,
        )


SEAMS = (
    Seam(
        "sglang.srt.managers.scheduler_components.metrics_reporter.SchedulerMetricsReporter.update_spec_metrics",
        "self, bs, num_correct_drafts, num_accept_tokens, num_block_accept_tokens, num_cap_tokens",
        "before",
        reason="A draft that is never accepted shows only as a figure in SGLang's log of each batch.",
        until="SGLang warns of it.",
        hook=_count_round,
    ),
)
