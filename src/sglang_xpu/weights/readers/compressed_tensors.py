"""compressed-tensors, which llmcompressor writes. For N outputs and K inputs in G groups, its packings are these:

PACKED    weight_packed [N, K / 8] of int32 words, weight_scale [N, G], weight_zero_point [N / 8, G], weight_g_idx [K]
UNPACKED  weight [N, K] in int8 or e4m3, and a weight_scale for the tensor, each row, each group or each block
NVFP4     weight_packed [N, K / 2] of bytes, weight_scale [N, K / 16], and weight_global_scale, which divides

8-bit modules have four codes in a word. PACKED and NVFP4 may also hold stacked experts, with a leading expert
dimension: gate_up_proj_packed, gate_up_proj_scale and so on.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from sglang_xpu.weights.codec import Codec, Parts
from sglang_xpu.weights.codecs._floats import E4M3_NAN
from sglang_xpu.weights.codecs.fp8 import Fp8
from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.codecs.int8 import Int8
from sglang_xpu.weights.codecs.nvfp4 import Nvfp4
from sglang_xpu.weights.matrix import Matrix
from sglang_xpu.weights.plan import Plan
from sglang_xpu.weights.readers import _nvfp4
from sglang_xpu.weights.readers._config import Config, group_size
from sglang_xpu.weights.readers._words import codes_per_word, unpack, zero_points
from sglang_xpu.weights.refusal import unsupported
from sglang_xpu.weights.stored import WORDS, Packing, Scheme, StoredModule


def _scales_and_zeros(stored: StoredModule, outputs: int, inputs: int) -> Parts:
    """Reads the scales and zero points. Per-tensor and per-block ones are repeated for each row."""
    codec, given, groups = stored.scheme.codec, stored.tensors["weight_scale"][1], stored.group_count(inputs)
    block = outputs if given.numel() == 1 and not codec.group else stored.scheme.block
    shape: tuple[int, ...] = math.ceil(outputs / block), groups
    shape = tuple(given.shape) if groups == 1 and given.numel() == shape[0] else shape  # may have fewer dimensions

    def by_row(tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, groups).repeat_interleave(block, 0)[:outputs]

    tables = {"scales": by_row(stored.scales("weight_scale", *shape))}
    if not codec.zeros:
        return tables
    if stored.tensors["weight_zero_point"][1].dtype == torch.int32:
        words = stored.get("weight_zero_point", WORDS, math.ceil(outputs / codes_per_word(codec)), groups)
        return tables | zero_points(unpack(words.T, codec).T[:outputs], codec)
    signed = by_row(stored.get("weight_zero_point", (torch.int8,), *shape))
    return tables | zero_points(signed + Int4.middle if isinstance(codec, Int4) else signed, codec)


def _read_stack(read: Callable[[StoredModule], Matrix], stored: StoredModule) -> Matrix:
    """Reads a module that may be a layer's stacked experts, whose rows are then concatenated."""
    if (stack := stored.tensors["weight_packed"][1]).ndim != 3 or ".experts." not in stored.name:
        return read(stored)
    rows = {}
    for suffix, (name, tensor) in stored.tensors.items():
        if suffix == "weight_global_scale" and tensor.numel() == len(stack):  # each expert has one
            rows[suffix] = name, tensor.reshape(-1, 1).repeat_interleave(stack.shape[1], 0)
        else:
            rows[suffix] = name, stored.get(suffix, (tensor.dtype,), len(stack), None, None).flatten(0, 1)
    return dataclasses.replace(read(stored._replace(tensors=rows)), experts=len(stack))


def _read_nvfp4(stored: StoredModule) -> Matrix:
    return _nvfp4.read(stored, "weight_packed", "weight_global_scale", divides=True)


def _read_packed(stored: StoredModule) -> Matrix:
    codec, words = stored.scheme.codec, stored.get("weight_packed", WORDS, None, None)
    inputs = words.shape[1] * codes_per_word(codec)

    def codes(rows: slice, device: torch.device) -> Tensor:
        return unpack(words[rows].to(device), codec)

    return stored.matrix(inputs, codes, **_scales_and_zeros(stored, len(words), inputs))


def _read_unpacked(stored: StoredModule) -> Matrix:
    codec = stored.scheme.codec
    data = stored.get("weight", (torch.float8_e4m3fn if isinstance(codec, Fp8) else torch.int8,), None, None)

    def codes(rows: slice, device: torch.device) -> Tensor:
        chunk = data[rows].view(torch.int8 if isinstance(codec, Int8) else torch.uint8).to(device)
        if isinstance(codec, Fp8):
            stored.require("weight", (chunk & E4M3_NAN).max() < E4M3_NAN, "holds NaN")
        return chunk + Int4.middle if isinstance(codec, Int4) else chunk

    return stored.matrix(data.shape[1], codes, **_scales_and_zeros(stored, *data.shape))


OPTIONAL = {"zeros": "weight_zero_point", "order": "weight_g_idx"}
PACKED = Packing(partial(_read_stack, _read_packed), ("weight_packed", "weight_scale"), **OPTIONAL)
UNPACKED = Packing(_read_unpacked, ("weight", "weight_scale"), **OPTIONAL)
NVFP4 = Packing(partial(_read_stack, _read_nvfp4), ("weight_packed", "weight_scale", "weight_global_scale"), **OPTIONAL)

INTEGERS: dict[tuple[str, int], type[Codec]] = {("int", 4): Int4, ("int", 8): Int8}
# Maps each `format` to its packing, and to the codec for each type and number of bits that it can hold.
FORMATS: dict[str, tuple[Packing, dict[tuple[str, int], type[Codec]]]] = {
    "pack-quantized": (PACKED, INTEGERS),
    **dict.fromkeys(
        ("int-quantized", "float-quantized", "naive-quantized"), (UNPACKED, INTEGERS | {("float", 8): Fp8})
    ),
    "nvfp4-pack-quantized": (NVFP4, {("float", 4): Nvfp4}),
}


def _scheme(label: str, weights: Config) -> Scheme:
    packing, codecs = FORMATS.get(label, (None, {}))
    kind, zeros = codecs.get((weights["type"], weights["num_bits"])), not weights.get("symmetric", True)
    if not kind:
        raise unsupported(f"{weights['num_bits']}-bit {weights['type']} weights in compressed-tensors' {label} format")
    if zeros and weights["type"] == "float":
        raise unsupported("float weights with zero points")
    block, group = weights.get("block_structure") or (1, weights.get("group_size"))
    ordered = weights.get("actorder") in (True, "group", "dynamic")
    return Scheme(packing, kind(group_size(group), zeros, ordered), block)


def _plan(config: Config) -> Plan:
    if (sparse := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise unsupported(f"sparse weights in the {sparse} format")
    rules: list[tuple[str, Scheme | None]] = [(name, None) for name in config.get("ignore") or ()]
    for group in (config.get("config_groups") or {}).values():
        if group.get("weights"):
            scheme = _scheme(group.get("format") or config["format"], group["weights"])
            rules += [(target, scheme) for target in group["targets"]]
    plan = Plan(dict(rules).get("Linear"))
    for name, rule in rules:
        name = "re:.*embed" if name == "Embedding" else name
        plan.add(f"^(?:{name[3:]})" if name.startswith("re:") else name, rule)
    return plan


METHODS = {"compressed-tensors": _plan}
