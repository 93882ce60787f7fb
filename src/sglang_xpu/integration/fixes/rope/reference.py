"""Rope as the model's own class in transformers makes it."""

import importlib
import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sglang_xpu.providers.selfcheck.trial import brief

logger = logging.getLogger(__name__)


class Turns(NamedTuple):
    frequencies: Tensor
    scale: float

    def table(self, positions: Tensor) -> Tensor:
        """In SGLang's layout: for each position, the cosines and then the sines."""
        angles = torch.outer(positions.float(), self.frequencies)
        return torch.cat([angles.cos(), angles.sin()], 1) * self.scale


def _built(config: Any) -> Any:
    module = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    classes = [
        each
        for name, each in vars(module).items()
        if name.endswith("RotaryEmbedding") and each.__init__.__annotations__.get("config") is type(config)
    ]
    with torch.device("cpu"):
        return classes[0](config) if len(classes) == 1 else None


def turns(config: Any) -> dict[str | None, Turns]:
    """By the type of layer, or under None if all are alike. It is empty for a model that does rope in its own way."""
    if config is None or not getattr(config, "rope_parameters", None):
        return {}
    try:
        rope = _built(config)
    except Exception as error:
        logger.warning(
            "sglang-xpu: transformers cannot build this rope (%s), so SGLang's goes unchecked.", brief(error)
        )
        return {}
    prefixes = {None: ""} | {kind: f"{kind}_" for kind in getattr(config, "layer_types", None) or ()}
    found = {
        kind: Turns(getattr(rope, f"{prefix}inv_freq"), getattr(rope, f"{prefix}attention_scaling"))
        for kind, prefix in prefixes.items()
        if hasattr(rope, f"{prefix}inv_freq") and hasattr(rope, f"{prefix}attention_scaling")
    }
    return {kind: each for kind, each in found.items() if each.frequencies.diff().max() <= 0}  # or it reorders them
