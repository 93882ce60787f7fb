"""Turns a checkpoint's tensors, in any order, into one weight for each module."""

import collections
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from sglang_xpu.formats.matrix import Matrix
from sglang_xpu.formats.packings import MARKS, PACKINGS, Stored, needs, split
from sglang_xpu.formats.plan import Plan
from sglang_xpu.formats.scheme import Refusal, Scheme

# Inputs stay in 16 bits, and the codes tell the shape.
UNUSED = {"input_scale", "input_zero_point", "activation_scale", "weight_shape"}
PASSED_ON = {"bias", "k_scale", "v_scale", "kv_scale", "output_scale"}


def gather(plan: Plan, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor | Matrix]]:
    """A quantised module comes out under the name that its 16-bit weight would have. Other tensors pass through."""
    waiting: dict[str, dict[str, tuple[str, Tensor]]] = collections.defaultdict(dict)
    schemes: dict[str, Scheme] = {}  # by quantised module
    others: dict[str, str] = {}  # by module: a tensor that it should not have if it is quantised
    for name, tensor in tensors:
        module, suffix = split(name)
        if suffix in UNUSED:
            continue
        if suffix not in MARKS and not (suffix == "weight" and tensor.itemsize == 1):
            if suffix not in PASSED_ON:
                others[module] = name
            yield name, tensor
            continue
        if (scheme := schemes.get(module) or plan.of_stored(module)) is None:
            raise Refusal(f"{name} is quantised, but the quantization_config does not say how.")
        schemes[module] = scheme
        if suffix not in needs(scheme):
            _check_idle(name, suffix, tensor, scheme)
            continue
        waiting[module][suffix] = name, tensor
        if waiting[module].keys() == needs(scheme):
            matrix = PACKINGS[scheme.packing].read(Stored(module, scheme, waiting.pop(module)))
            yield module if matrix.experts else f"{module}.weight", matrix
    for module in sorted(others.keys() & schemes.keys()):
        raise Refusal(f"{others[module]} has no place in its module, which is quantised.")
    for module, found in waiting.items():
        missing = " and ".join(sorted(needs(schemes[module]) - found.keys()))
        raise Refusal(f"{module} is missing its {missing}.")


def _check_idle(name: str, suffix: str, tensor: Tensor, scheme: Scheme) -> None:
    """Some producers write an order or zero points that change nothing."""
    packing, flat = PACKINGS[scheme.packing], tensor.flatten().cpu()
    if suffix == packing.order:
        if not torch.equal(flat.long(), torch.arange(len(flat)) // (scheme.group or len(flat))):
            raise Refusal(f"{name} reorders the inputs, but the quantization_config has no act-order.")
    elif suffix != packing.zeros or flat.float().any():
        raise Refusal(f"{name} has no place in the format that the quantization_config gives its module.")
