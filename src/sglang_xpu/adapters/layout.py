"""The modules of the served model that can take an update, and which of them a name in an adapter means."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

# The projections that SGLang fuses into one module, and the range of its slices that each one is.
FUSED = {
    "qkv_proj": {"q_proj": (0, 1), "k_proj": (1, 2), "v_proj": (2, 3)},
    "gate_up_proj": {"gate_proj": (0, 1), "up_proj": (1, 2)},
    "in_proj_qkvz": {"in_proj_qkv": (0, 3), "in_proj_z": (3, 4)},
    "in_proj_ba": {"in_proj_b": (0, 1), "in_proj_a": (1, 2)},
    "fused_qkv_a_proj_with_mqa": {"q_a_proj": (0, 1), "kv_a_proj_with_mqa": (1, 2)},
}

# Parts of a module's path that transformers and SGLang, or two classes for one checkpoint, do not agree on.
_OPTIONAL = frozenset({"model", "language_model", "self_attn", "attn", "attention"})
_SYNONYMS = {"block_sparse_moe": "mlp", "feed_forward": "mlp", "unembed_tokens": "lm_head"}
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")


class SavedWeight(NamedTuple):
    """This process's rows of a base weight that peft saves a copy of."""

    rows: torch.Tensor
    start: int


@dataclass(frozen=True, eq=False)
class Target:
    """Sizes are the whole model's, not one tensor-parallel rank's."""

    module: str  # its path in the served model
    kind: str  # its name in --lora-target-modules
    inputs: int
    widths: tuple[int, ...]  # the outputs of each slice; the pool gives each slice its own lora_A
    experts: int = 0
    base: SavedWeight | None = None
    alternate: bool = False  # whether the model's rows take turns between its two slices, as gpt-oss's gate and up do


class Place(NamedTuple):
    """Slices [first, last) of a target."""

    target: Target
    first: int
    last: int

    @property
    def outputs(self) -> int:
        return sum(self.target.widths[self.first : self.last])


class Layout:
    def __init__(
        self, targets: Iterable[Target], dtype: torch.dtype, elsewhere: Callable[[str], bool] = lambda name: False
    ) -> None:
        """`elsewhere` says whether a module belongs to another stage of a pipeline."""
        self.targets = list(targets)
        self.dtype = dtype
        self.elsewhere = elsewhere
        self._places: dict[str, Place] = {}
        for target in self.targets:
            parent, dot, leaf = canonical(target.module).rpartition(".")
            parts = FUSED.get(leaf, {})
            if parts and max(last for _, last in parts.values()) == len(target.widths):
                self._places |= {parent + dot + part: Place(target, *span) for part, span in parts.items()}
            self._places[parent + dot + leaf] = Place(target, 0, len(target.widths))

    def find(self, name: str) -> Place | None:
        return self._places.get(canonical(name))


def canonical(name: str) -> str:
    return ".".join(_SYNONYMS.get(part, part) for part in name.split(".") if part not in _OPTIONAL)


def layer_of(name: str) -> int | None:
    return int(match[1]) if (match := _LAYER.search(name)) else None
