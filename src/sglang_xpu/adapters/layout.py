"""Describes the served model's modules that can take LoRA, and maps an adapter's module names to them."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from sglang_xpu.adapters.refusal import OTHER_MODEL, Refusal

# SGLang merges these projections into one module. Each projection is a range of that module's output slices.
MERGED = {
    "qkv_proj": {"q_proj": (0, 1), "k_proj": (1, 2), "v_proj": (2, 3)},
    "gate_up_proj": {"gate_proj": (0, 1), "up_proj": (1, 2), "w1": (0, 1), "w3": (1, 2)},
    "in_proj_qkvz": {"in_proj_qkv": (0, 3), "in_proj_z": (3, 4)},
    "in_proj_ba": {"in_proj_b": (0, 1), "in_proj_a": (1, 2)},
    "fused_qkv_a_proj_with_mqa": {"q_a_proj": (0, 1), "kv_a_proj_with_mqa": (1, 2)},
}

_ALIASES = {"down_proj": ("w2",)}

# These parts of a module's path differ between transformers and SGLang, or between two classes for one checkpoint.
_IGNORED_IN_NAMES = frozenset({"model", "language_model", "backbone", "moe", "self_attn", "attn", "attention"})
_SYNONYMS = {"block_sparse_moe": "mlp", "feed_forward": "mlp", "unembed_tokens": "lm_head"}
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")


class SavedWeight(NamedTuple):
    """This rank's shard of the served embedding or head, to compare with an adapter's copy."""

    rows: torch.Tensor
    start: int  # a row of the whole weight
    address: int  # of the weight's memory, which tied modules share
    error: torch.Tensor | None = None  # [rows, 1], if they were rounded at load: the most that a weight has moved
    quantised: bool = False  # whether the checkpoint itself is quantised, so that its 16-bit weights are unknown


@dataclass(frozen=True, eq=False)
class Target:
    """A module of the served model that can take LoRA. Sizes are the whole model's, not a tensor-parallel shard's."""

    module: str  # its path in the served model
    kind: str  # the name of its buffer in SGLang's LoRA pool, such as "qkv_proj"
    inputs: int
    widths: tuple[int, ...]  # the output size of each slice; the pool gives each slice its own lora_A
    experts: int = 0  # the number of routed experts, or 0 for a dense module
    base: SavedWeight | None = None  # only for the embedding and the head
    alternate: bool = False  # whether the rows of its two slices are interleaved, as gpt-oss's gate and up are
    order: torch.Tensor | None = None  # if SGLang permutes the weight's rows: the checkpoint's row for each row of b
    keys_as_values: bool = False  # whether the checkpoint has no v_proj, so that SGLang uses k_proj for v too


class SliceRange(NamedTuple):
    """The output slices [first, last) of a target."""

    target: Target
    first: int
    last: int

    @property
    def outputs(self) -> int:
        return sum(self.target.widths[self.first : self.last])


class Layout:
    """All the LoRA targets of the served model."""

    def __init__(
        self,
        targets: Iterable[Target],
        dtype: torch.dtype,
        on_other_stage: Callable[[str], bool] = lambda name: False,
        obstacles: Mapping[str, str] | None = None,
        model_type: str = "",
    ) -> None:
        """`on_other_stage(name)` tells whether a module is on another pipeline stage.

        `obstacles` maps a module that cannot take LoRA to the end of a refusal's message, which gives the reason and a
        workaround. The message also applies to the module's children.
        """
        self.targets = list(targets)
        self.dtype = dtype
        self.on_other_stage = on_other_stage
        self.model_type = model_type
        self._obstacles = {name: why for module, why in (obstacles or {}).items() for name in _adapter_names(module)}
        self._ranges: dict[str, SliceRange] = {}
        for target in self.targets:
            names, slices = _adapter_names(target.module), len(target.widths)
            # A merged module's projections can be adapted separately only if the pool has a slice for each.
            splittable = max((span[1] for span in names.values() if span), default=0) == slices
            for name, span in names.items():
                if span is None:
                    self._ranges[name] = SliceRange(target, 0, slices)
                elif splittable and not (target.keys_as_values and name.endswith("v_proj")):
                    self._ranges[name] = SliceRange(target, *span)

    def find(self, name: str) -> SliceRange | None:
        """Returns the target and the slices that an adapter's module `name` refers to, if the model has them."""
        return self._ranges.get(canonical(name))

    def refusal(self, name: str) -> Refusal:
        """Returns the error for an adapter that adapts `name`, a module that `find` does not know."""
        path = canonical(name)
        while path and path not in self._obstacles:
            path = path.rpartition(".")[0]
        if path:
            return Refusal(f"it adapts {name}, {self._obstacles[path]}")
        return Refusal(f"it adapts {name}, which this model lacks, as SGLang builds it. {OTHER_MODEL}")


def _adapter_names(module: str) -> dict[str, tuple[int, int] | None]:
    """Maps each name that an adapter may use for `module` to a range of slices, or to None for the whole module."""
    parent, dot, leaf = canonical(module).rpartition(".")
    leaves = {**MERGED.get(leaf, {}), **dict.fromkeys((leaf, *_ALIASES.get(leaf, ())))}
    return {parent + dot + name: span for name, span in leaves.items()}


def canonical(name: str) -> str:
    """Returns a module's name in a form that is the same for transformers and for SGLang."""
    return ".".join(_SYNONYMS.get(part, part) for part in name.split(".") if part not in _IGNORED_IN_NAMES)


def layer_of(name: str) -> int | None:
    return int(match[1]) if (match := _LAYER.search(name)) else None
