"""Says aloud what SGLang does in silence: on an XPU, EAGLE's verification ignores a request's temperature."""

import logging

from sglang_xpu.integration.core.feature import Feature, Launch

logger = logging.getLogger(__name__)

FEATURE = Feature("a warning about speculation", found_in=("1.0.1",))

VERIFIED_AS_EAGLE = ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE")


def resolve_arguments(launch: Launch) -> None:
    args = launch.args
    if args.device == "xpu" and (args.speculative_algorithm or "").upper() in VERIFIED_AS_EAGLE:
        logger.warning(
            "sglang-xpu: on an XPU, SGLang verifies speculated tokens greedily, so temperature, top_p and top_k "
            "apply only to a request's first token. Leave --speculative-algorithm out if you need them."
        )
