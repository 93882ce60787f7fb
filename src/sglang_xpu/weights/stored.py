"""Describes how a checkpoint stores a quantised module, and checks the module's tensors for its reader."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_xpu.weights.codec import Codec, Parts
from sglang_xpu.weights.matrix import Matrix
from sglang_xpu.weights.refusal import Refusal

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float8_e8m0fnu)
WORDS, BYTES, INDICES = (torch.int32,), (torch.uint8,), (torch.int32, torch.int64)

# Suffixes that only a quantised module has.
QUANTISED_SUFFIXES = {"qweight", "qzeros", "scales", "g_idx", "blocks"}
QUANTISED_SUFFIXES |= {"weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"}
QUANTISED_SUFFIXES |= {"weight_global_scale", "weight_scale_2"}


def split(name: str) -> tuple[str, str]:
    """Splits a tensor's name into its module and its suffix, and normalises the suffix."""
    module, _, suffix = name.rpartition(".")
    # Stacked experts have no dot before the suffix, as in experts.gate_up_proj_scales.
    if module.endswith(".experts") and (stack := re.fullmatch(r"(\w+?_proj)(?:_(\w+))?", suffix)):
        module, suffix = f"{module}.{stack[1]}", stack[2] or "weight"
        suffix = suffix if suffix in ("weight", "bias", "blocks", "scales") else f"weight_{suffix}"
    # Despite its name, weight_scale_inv multiplies the codes, like any other scale.
    return module, "weight_scale" if suffix == "weight_scale_inv" else suffix


class Packing(NamedTuple):
    """The set of tensors in which a producer stores a module, and the function that reads them."""

    read: Callable[["StoredModule"], Matrix]
    always: tuple[str, ...]  # the suffixes of the tensors that every module has
    zeros: str = ""  # the suffix of the zero points, if only an asymmetric module has them
    order: str = ""  # the suffix of the group indices, which only a module with act-order has


class Scheme(NamedTuple):
    """What a checkpoint's configuration says about one quantised module."""

    packing: Packing | None  # None for 16-bit weights that are quantised as they load
    codec: Codec  # its group may have any size, and its `scale_dtype` is the one that this producer usually writes
    block: int = 1  # the number of output rows that share a scale

    def suffixes(self) -> set[str]:
        """Returns the suffixes of the module's tensors."""
        assert self.packing
        zeros, order = self.packing.zeros if self.codec.zeros else "", self.packing.order if self.codec.ordered else ""
        return {*self.packing.always, zeros, order} - {""}


class StoredModule(NamedTuple):
    """One quantised module's tensors, as the checkpoint stores them."""

    name: str
    scheme: Scheme
    tensors: Mapping[str, tuple[str, Tensor]]  # maps a suffix to the tensor's full name and the tensor

    def get(self, suffix: str, dtypes: tuple[torch.dtype, ...], *shape: int | None) -> Tensor:
        """Returns a tensor on the CPU, after checking its dtype and shape. A size of None matches any size."""
        name, tensor = self.tensors[suffix]
        if tensor.dtype not in dtypes:
            raise Refusal(f"{name} has the dtype {tensor.dtype}, not {dtypes[0]}.")
        if tensor.ndim != len(shape) or any(a not in (None, b) for a, b in zip(shape, tensor.shape, strict=True)):
            wanted = ", ".join(str(size or "any") for size in shape)
            raise Refusal(
                f"{name} has the shape {list(tensor.shape)}, but the module's codes and the quantization_config "
                f"call for [{wanted}]."
            )
        return tensor.cpu()

    def scales(self, suffix: str, *shape: int) -> Tensor:
        """Returns finite float scales, in the dtype that they are stored in if that has 16 bits or more."""
        scales = self.get(suffix, FLOATS, *shape)
        scales = scales.float() if scales.itemsize == 1 else scales
        self.require(suffix, scales.isfinite().all(), "holds NaN or infinity")
        return scales

    def group_count(self, inputs: int) -> int:
        return math.ceil(inputs / (self.scheme.codec.group or inputs))

    def require(self, suffix: str, condition: Tensor | bool, complaint: str) -> None:
        if not condition:
            raise Refusal(f"{self.tensors[suffix][0]} {complaint}.")

    def matrix(self, inputs: int, codes: Callable[[slice, torch.device], Tensor], **tables: Tensor) -> Matrix:
        """Returns the module's matrix. `codes` unpacks some rows on a device, and `tables` are the other parts."""

        def read(rows: slice, device: torch.device) -> Parts:
            return {"codes": codes(rows, device)} | {name: table[rows].to(device) for name, table in tables.items()}

        codec = dataclasses.replace(self.scheme.codec, zeros="zeros" in tables, scale_dtype=None)
        codec = codec.with_scales_in(tables["scales"].dtype)
        return Matrix(self.name, codec, len(tables["scales"]), inputs, read, self._act_order(inputs))

    def _act_order(self, inputs: int) -> Tensor | None:
        if not (self.scheme.codec.ordered and self.scheme.packing):
            return None
        suffix, count = self.scheme.packing.order, self.group_count(inputs)
        groups = self.get(suffix, INDICES, inputs).long()
        self.require(
            suffix, ((groups >= 0) & (groups < count)).all(), f"names groups beyond the {count} that there are"
        )
        return groups
