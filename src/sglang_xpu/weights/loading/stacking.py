"""Stacks gpt-oss's experts. auto-round saves each expert separately, but SGLang's loader takes a layer's together."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from sglang_xpu.weights.codec import Parts
from sglang_xpu.weights.matrix import Matrix
from sglang_xpu.weights.refusal import Refusal

ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")
PROJECTIONS = {"gate_up": ("gate", "up"), "down": ("down",)}  # a stack interleaves the rows of these projections

Items = Iterable[tuple[str, Tensor | Matrix]]


def stack_experts(items: Items, experts: int) -> Iterator[tuple[str, Tensor | Matrix]]:
    """Replaces each layer's separate experts with stacks, and passes other items through.

    A stack of 16-bit weights is [experts, inputs, outputs], as in the published checkpoints.
    """
    waiting: dict[tuple[str, str, str], dict[str, Any]] = collections.defaultdict(dict)

    def names(block: str, stack: str, suffix: str) -> list[str]:
        return [f"{block}.{expert}.{kind}_proj.{suffix}" for expert in range(experts) for kind in PROJECTIONS[stack]]

    for name, item in items:
        if not (found := ONE_EXPERT.fullmatch(name)):
            yield name, item
            continue
        if int(found[2]) >= experts:
            raise Refusal(f"the model has no place for {name}, as its config.json gives it {experts} experts.")
        block, stack, suffix = key = found[1], "down" if found[3] == "down" else "gate_up", found[4]
        waiting[key][name] = item
        if len(waiting[key]) == experts * len(PROJECTIONS[stack]):
            arrived, whole = waiting.pop(key), f"{block}.{stack}_proj{'_bias' if suffix == 'bias' else ''}"
            yield whole, _stack(whole, {name: arrived[name] for name in names(*key)}, experts)
    for key, arrived in waiting.items():
        raise Refusal(f"{next(name for name in names(*key) if name not in arrived)} is missing.")


def _stack(name: str, parts: dict[str, Any], experts: int) -> Tensor | Matrix:
    """Stacks the experts' tensors or matrices, which must all have one shape and format."""
    (first_name, first), *_ = parts.items()
    for other_name, other in parts.items():
        alike = type(other) is type(first) and other.shape == first.shape
        if alike and isinstance(first, Matrix):
            alike = dataclasses.replace(other.codec, zeros=first.codec.zeros) == first.codec
            alike = alike and torch.equal(other.positions(other.codec.group), first.positions(first.codec.group))
        if not alike:
            raise Refusal(f"{other_name} and {first_name} make one tensor, but differ in shape or format.")
    if isinstance(first, Matrix):
        return _stack_matrices(name, list(parts.values()), experts)
    rows = _interleave(list(parts.values()), experts)
    return rows.mT if rows.ndim == 3 else rows


def _interleave(tensors: list[Tensor], experts: int) -> Tensor:
    """Interleaves the rows of each expert's tensors, and returns [experts, rows, ...]. They are ordered by expert."""
    return torch.stack(tensors).unflatten(0, (experts, -1)).transpose(1, 2).flatten(1, 2)


def _stack_matrices(name: str, modules: list[Matrix], experts: int) -> Matrix:
    """Returns one matrix whose rows are the experts' interleaved rows. They are still unpacked on demand."""
    first, per_expert = modules[0], len(modules) // experts
    outputs = per_expert * first.outputs  # the number of rows of one expert
    codec = dataclasses.replace(first.codec, zeros=any(module.codec.zeros for module in modules))

    def read(rows: slice, device: torch.device) -> Parts:
        found: dict[str, list[Tensor]] = {part: [] for part in codec.part_names}
        for expert in range(rows.start // outputs, (rows.stop - 1) // outputs + 1):
            start, stop = max(rows.start - expert * outputs, 0), min(rows.stop - expert * outputs, outputs)
            module_rows = slice(start // per_expert, (stop - 1) // per_expert + 1)
            own = modules[expert * per_expert : (expert + 1) * per_expert]
            adopted = [codec.adopt(module.codec, module.read(module_rows, device)) for module in own]
            for part, pieces in found.items():
                interleaved = _interleave([parts[part] for parts in adopted], experts=1)[0]
                pieces.append(interleaved[start % per_expert :][: stop - start])
        return {part: torch.cat(pieces) for part, pieces in found.items()}

    return Matrix(name, codec, experts * outputs, first.inputs, read, first.groups, experts)
