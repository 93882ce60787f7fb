"""Updates to the routed experts of a mixture-of-experts layer."""

from collections.abc import Mapping

import torch

from sglang_xpu.adapters.layout import Layout
from sglang_xpu.adapters.options import Options
from sglang_xpu.adapters.refusal import MERGE, Refusal
from sglang_xpu.adapters.update import Update


def expert_updates(
    factors: Mapping[str, tuple[torch.Tensor, torch.Tensor]], options: Options, layout: Layout
) -> list[Update]:
    if factors:
        raise Refusal(f"it adapts routed experts ({next(iter(factors))}), which are not served. {MERGE}")
    return []
