"""Says aloud what SGLang does in silence: on an XPU, EAGLE's verification ignores a request's temperature."""

import logging
from typing import Any

logger = logging.getLogger(__name__)

VERIFIED_AS_EAGLE = ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE")


def resolve_arguments(server_args: Any) -> None:
    if server_args.device == "xpu" and (server_args.speculative_algorithm or "").upper() in VERIFIED_AS_EAGLE:
        logger.warning(
            "sglang-xpu: on an XPU, SGLang verifies speculated tokens greedily, so temperature, top_p and top_k "
            "apply only to a request's first token. Leave --speculative-algorithm out if you need them."
        )
