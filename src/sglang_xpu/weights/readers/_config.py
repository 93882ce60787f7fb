"""Reads the fields of a `quantization_config` that several producers share."""

from collections.abc import Mapping
from typing import Any

from sglang_xpu.weights.codec import GROUPS
from sglang_xpu.weights.plan import Plan
from sglang_xpu.weights.refusal import unsupported

Config = Mapping[str, Any]


def add_skipped_modules(plan: Plan, config: Config) -> Plan:
    for name in (*(config.get("modules_to_not_convert") or ()), *(config.get("ignored_layers") or ())):
        plan.add(name, None)
    return plan


def group_size(size: int | None) -> int:
    if (size := max(size or 0, 0)) % min(GROUPS):  # the tools write -1 or None for per-channel
        raise unsupported(f"groups of {size} inputs, which is not a multiple of {min(GROUPS)}")
    return int(size)
