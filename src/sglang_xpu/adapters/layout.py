"""The modules of the served model that can take an update, and which of them a name in an adapter means."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from sglang_xpu.adapters.refusal import OTHER_MODEL, Refusal

# The projections that SGLang fuses into one module, and the range of its slices that each one is.
FUSED = {
    "qkv_proj": {"q_proj": (0, 1), "k_proj": (1, 2), "v_proj": (2, 3)},
    "gate_up_proj": {"gate_proj": (0, 1), "up_proj": (1, 2), "w1": (0, 1), "w3": (1, 2)},
    "in_proj_qkvz": {"in_proj_qkv": (0, 3), "in_proj_z": (3, 4)},
    "in_proj_ba": {"in_proj_b": (0, 1), "in_proj_a": (1, 2)},
    "fused_qkv_a_proj_with_mqa": {"q_a_proj": (0, 1), "kv_a_proj_with_mqa": (1, 2)},
}

_ALIASES = {"down_proj": ("w2",)}

# Parts of a module's path that transformers and SGLang, or two classes for one checkpoint, do not agree on.
_OPTIONAL = frozenset({"model", "language_model", "backbone", "moe", "self_attn", "attn", "attention"})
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
    kind: str  # the name of its buffer in the pool
    inputs: int
    widths: tuple[int, ...]  # the outputs of each slice; the pool gives each slice its own lora_A
    experts: int = 0
    base: SavedWeight | None = None
    alternate: bool = False  # whether the model's rows take turns between its two slices, as gpt-oss's gate and up do
    order: torch.Tensor | None = None  # the checkpoint's row for each row of b, where SGLang moves the weight's rows
    keys_as_values: bool = False  # whether the slice of v is SGLang's copy of k_proj, the checkpoint having no v_proj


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
        self,
        targets: Iterable[Target],
        dtype: torch.dtype,
        elsewhere: Callable[[str], bool] = lambda name: False,
        obstacles: Mapping[str, str] | None = None,
        model_type: str = "",
    ) -> None:
        """`elsewhere` says whether a module belongs to another stage of a pipeline.

        `obstacles` says, for a module that is no target, why neither it nor any within it takes LoRA, and the way out.
        """
        self.targets = list(targets)
        self.dtype = dtype
        self.elsewhere = elsewhere
        self.model_type = model_type
        self._obstacles = {name: why for module, why in (obstacles or {}).items() for name in _names(module)}
        self._places: dict[str, Place] = {}
        for target in self.targets:
            names, slices = _names(target.module), len(target.widths)
            divides = max((span[1] for span in names.values() if span), default=0) == slices
            for name, span in names.items():
                if span is None:
                    self._places[name] = Place(target, 0, slices)
                elif divides and not (target.keys_as_values and name.endswith("v_proj")):
                    self._places[name] = Place(target, *span)

    def find(self, name: str) -> Place | None:
        return self._places.get(canonical(name))

    def refusal(self, name: str) -> Refusal:
        """For an adapter of a module that has no place."""
        path = canonical(name)
        while path and path not in self._obstacles:
            path = path.rpartition(".")[0]
        if path:
            return Refusal(f"it adapts {name}, {self._obstacles[path]}")
        return Refusal(f"it adapts {name}, which this model lacks, as SGLang builds it. {OTHER_MODEL}")


def _names(module: str) -> dict[str, tuple[int, int] | None]:
    """What an adapter may call a module or a part of it, and the slices of each part."""
    parent, dot, leaf = canonical(module).rpartition(".")
    leaves = {**FUSED.get(leaf, {}), **dict.fromkeys((leaf, *_ALIASES.get(leaf, ())))}
    return {parent + dot + name: span for name, span in leaves.items()}


def canonical(name: str) -> str:
    return ".".join(_SYNONYMS.get(part, part) for part in name.split(".") if part not in _OPTIONAL)


def layer_of(name: str) -> int | None:
    return int(match[1]) if (match := _LAYER.search(name)) else None
