"""Groups a checkpoint's tensors, which may arrive in any order, into one weight for each module."""

import collections
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from sglang_xpu.weights.matrix import Matrix
from sglang_xpu.weights.plan import Plan
from sglang_xpu.weights.refusal import Refusal
from sglang_xpu.weights.stored import QUANTISED_SUFFIXES, Scheme, StoredModule, split

# Activations are never quantised, and the codes give the shape, so these tensors are not needed.
UNUSED = {"input_scale", "input_global_scale", "input_zero_point", "activation_scale", "weight_shape"}


def gather(plan: Plan, tensors: Iterable[tuple[str, Tensor | Matrix]]) -> Iterator[tuple[str, Tensor | Matrix]]:
    """Yields each quantised module as a `Matrix`, under its 16-bit weight's name, and the unquantised tensors."""
    waiting: dict[str, dict[str, tuple[str, Tensor]]] = collections.defaultdict(dict)
    schemes: dict[str, Scheme] = {}  # the scheme of each quantised module
    unquantised: dict[str, str] = {}  # for each module, the name of an unquantised tensor other than its bias
    seen: set[str] = set()  # two files may hold the same tensor; files.py has checked that the copies are equal
    for name, tensor in tensors:
        if isinstance(tensor, Matrix):  # a GGUF file holds a whole module in one tensor
            yield name, tensor
            continue
        module, suffix = split(name)
        if suffix in UNUSED or name in seen:
            continue
        seen.add(name)
        if suffix not in QUANTISED_SUFFIXES and not (suffix == "weight" and tensor.itemsize == 1):
            if suffix != "bias":
                unquantised[module] = name
            yield name, tensor
            continue
        if not ((scheme := schemes.get(module) or plan.of_stored(module)) and scheme.packing):
            raise Refusal(f"{name} is quantised, but the quantization_config does not say how.")
        schemes[module] = scheme
        if suffix not in scheme.suffixes():
            _check_has_no_effect(name, suffix, tensor, scheme)
            continue
        waiting[module][suffix] = name, tensor
        if waiting[module].keys() == scheme.suffixes():
            matrix = scheme.packing.read(StoredModule(module, scheme, waiting.pop(module)))
            yield module if matrix.experts else f"{module}.weight", matrix
    for module in sorted(unquantised.keys() & schemes.keys()):
        raise Refusal(f"{unquantised[module]} has no place in its module, which is quantised.")
    for module, found in waiting.items():
        missing = " and ".join(sorted(schemes[module].suffixes() - found.keys()))
        raise Refusal(f"{module} is missing its {missing}.")


def require_plain(tensors: Iterable[tuple[str, Tensor]], rounds: bool) -> Iterator[tuple[str, Tensor]]:
    """Passes on the tensors of a checkpoint that has no quantization_config, and refuses quantised ones.

    Weights that were merely cast to fp8, without scales, are accepted, as loading casts them back to 16 bits. They are
    refused if `rounds` is true, which means that the load would quantise them a second time.
    """
    refused = (torch.int8, torch.uint8, *([torch.float8_e4m3fn] if rounds else []))
    for name, tensor in tensors:
        suffix = split(name)[1]
        if suffix in ("qweight", "weight_packed", "weight_scale") or (suffix == "weight" and tensor.dtype in refused):
            raise Refusal(
                f"{name} belongs to a quantised module, but config.json has no quantization_config that says how to "
                "read it. Restore the config.json that was published with these weights."
            )
        yield name, tensor


def _check_has_no_effect(name: str, suffix: str, tensor: Tensor, scheme: Scheme) -> None:
    """Refuses a tensor that the scheme does not use, unless it is a g_idx that reorders nothing or zero points of 0."""
    packing, values = scheme.packing, tensor.flatten().cpu()
    assert packing
    if suffix == packing.order:
        if not torch.equal(values.long(), torch.arange(len(values)) // (scheme.codec.group or len(values))):
            raise Refusal(f"{name} reorders the inputs, but the quantization_config has no act-order.")
    elif suffix != packing.zeros or values.float().any():
        raise Refusal(f"{name} has no place in the format that the quantization_config gives its module.")
