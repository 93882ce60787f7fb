"""compressed-tensors, which llmcompressor writes. For N outputs and K inputs in G groups, its packings are these:

PACKED    weight_packed [N, K / 8] of int32 words, weight_scale [N, G], weight_zero_point [N / 8, G], weight_g_idx [K]
UNPACKED  weight [N, K] in int8 or e4m3, and a weight_scale for the tensor, each row, each group or each block

8-bit modules have four codes in a word. PACKED may also hold stacked experts, with a leading expert dimension:
gate_up_proj_packed, gate_up_proj_scale and so on.
"""

import dataclasses
import math

import torch
from torch import Tensor

from sglang_xpu.weights.codec import Codec, Parts
from sglang_xpu.weights.codecs._floats import E4M3_NAN
from sglang_xpu.weights.codecs.fp8 import Fp8
from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.codecs.int8 import Int8
from sglang_xpu.weights.matrix import Matrix
from sglang_xpu.weights.plan import Plan
from sglang_xpu.weights.readers._config import Config, group_size
from sglang_xpu.weights.readers._words import codes_per_word, unpack, zero_points
from sglang_xpu.weights.refusal import unsupported
from sglang_xpu.weights.stored import WORDS, Packing, Scheme, StoredModule

CODECS: dict[tuple[str, int], type[Codec]] = {("int", 4): Int4, ("int", 8): Int8, ("float", 8): Fp8}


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


def _read_packed(stored: StoredModule) -> Matrix:
    if (stack := stored.tensors["weight_packed"][1]).ndim == 3 and ".experts." in stored.name:
        rows = {
            suffix: (name, stored.get(suffix, (tensor.dtype,), len(stack), None, None).flatten(0, 1))
            for suffix, (name, tensor) in stored.tensors.items()
        }
        return dataclasses.replace(_read_packed(stored._replace(tensors=rows)), experts=len(stack))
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


PACKED = Packing(_read_packed, ("weight_packed", "weight_scale"), "weight_zero_point", "weight_g_idx")
UNPACKED = Packing(_read_unpacked, ("weight", "weight_scale"), "weight_zero_point", "weight_g_idx")
PACKINGS = {"pack-quantized": PACKED} | dict.fromkeys(("int-quantized", "float-quantized", "naive-quantized"), UNPACKED)


def _scheme(label: str, weights: Config) -> Scheme:
    kind, zeros = CODECS.get((weights["type"], weights["num_bits"])), not weights.get("symmetric", True)
    if not kind or label not in PACKINGS:
        raise unsupported(f"{weights['num_bits']}-bit {weights['type']} weights in compressed-tensors' {label} format")
    if zeros and weights["type"] == "float":
        raise unsupported("float weights with zero points")
    block, group = weights.get("block_structure") or (1, weights.get("group_size"))
    ordered = weights.get("actorder") in (True, "group", "dynamic")
    return Scheme(PACKINGS[label], kind(group_size(group), zeros, ordered), block)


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
