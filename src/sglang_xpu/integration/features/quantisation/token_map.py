"""Gives a draft with --speculative-token-map the quantised rows of its tokens, from the target's head."""

from collections.abc import Callable
from typing import Any

from sglang_xpu.integration.core.seam import Seam, relies_on
from sglang_xpu.integration.features.quantisation.vocabulary_weight import VocabularyWeight


def _share(share: Callable[[Any], None], worker: Any) -> None:
    if worker.hot_token_id is None or worker.speculative_algorithm.is_eagle3():
        return share(worker)
    embedding, head = worker._resolve_shared_embed_and_head()
    if not isinstance(head, VocabularyWeight):
        return share(worker)
    worker.hot_token_id = worker.hot_token_id.to(head.device)
    worker.draft_runner.model.set_embed_and_head(embedding, head.select_rows(worker.hot_token_id))
    return None


WORKER = "sglang.srt.speculative.eagle_worker_v2.EagleDraftWorker"

SEAMS = (
    Seam(
        f"{WORKER}.init_lm_head",
        "self",
        "around",
        reason="SGLang clones the whole head, which dequantises it, and then keeps the rows of the map.",
        until="SGLang asks a quantisation method for some rows of a head.",
        hook=_share,
        serves="quant",
        digest="91cb29af1a",
    ),
    relies_on(f"{WORKER}._resolve_shared_embed_and_head", "self", "Gives the target's embedding and head."),
)
