"""Does the work of `detection` for a verify step, which has several rows of logits for each request."""

from typing import Any

from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.integration.fixes.non_finite.detection import UNTIL


def _record_maxima(accept: Any, step: Any, proposed: Any, *, logits_output: Any) -> None:
    """Stores the sum of the maxima of each request's accepted rows, which is finite only if they all are.

    `accept` is what `commit` returned, and `proposed` is what it was given.
    """
    if not step.batch.forward_mode.is_idle():
        maxima = logits_output.gather_vocab_shard().amax(-1)
        logits_output.xpu_top_logits = maxima[accept.accept_rows()].where(accept.accept_mask(), 0).sum(1)


SEAMS = (
    Seam(
        "sglang.srt.sampling.sampling_pipeline.VerifyStep.commit",
        "self, accept, logits_output",
        "after",
        reason="Finds the rows of a verify step that cannot be sampled.",
        until=UNTIL,
        hook=_record_maxima,
    ),
)
