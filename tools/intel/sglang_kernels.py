"""SGLang's own kernels on our default path."""

import dataclasses
import os
from collections.abc import Sequence
from unittest import mock

from sglang_xpu.ops.models import MODELS, Model
from tools.intel import launches, request
from tools.intel.launches import Use


def attention(families: Sequence[str], models: Sequence[Model], tiles: str = "our") -> list[Use]:
    """Prefill and decode as they launch with the plugin, named by head size."""
    from sglang_xpu.host.attention_ops import OPS  # This imports SGLang.

    return [
        dataclasses.replace(use, op=f"{op.name}, head {size}, {tiles} tiles")
        for op in OPS
        for size in sorted({model.head_size for model in models})
        for family in families
        for use in launches.uses(op, family, [model for model in models if model.head_size == size])
    ]


def attention_unaided(families: Sequence[str]) -> list[Use]:
    """The same at SGLang's own tiles. They spill enough to compile slowly, so there is one model."""
    with mock.patch.dict(os.environ, SGLANG_XPU_PROVIDER="attention=sglang"):
        return attention(families, MODELS[:1], tiles="SGLang's")


def bookkeeping(families: Sequence[str]) -> list[Use]:
    """All else that a request launches. Its attention is left to `attention`, which knows each family's tiles."""
    covered = {use.variant.name for use in attention(["bmg"], MODELS[:1])}
    variants = [variant for variant in request.record() if variant.name not in covered]
    return [Use("sglang_request", family, variant, "a Llama request") for variant in variants for family in families]
