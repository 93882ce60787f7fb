"""GPTQ, as gptqmodel and AutoGPTQ write it. For N outputs and K inputs in G groups, a 4-bit module has these tensors:

qweight [K / 8, N], qzeros [G, N / 8], scales [G, N], and with act-order g_idx [K]

An 8-bit module has four codes in a word. v1 stores each zero point minus 1, and v2 stores the zero point.
"""

import functools
import math
import re
from collections.abc import Callable

import torch
from torch import Tensor

from sglang_xpu.weights.codec import Parts
from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.codecs.int8 import Int8
from sglang_xpu.weights.matrix import Matrix
from sglang_xpu.weights.plan import Plan
from sglang_xpu.weights.readers._config import Config, add_skipped_modules, group_size
from sglang_xpu.weights.readers._words import codes_per_word, unpack, zero_points
from sglang_xpu.weights.refusal import unsupported
from sglang_xpu.weights.stored import WORDS, Packing, Scheme, StoredModule

SUFFIXES = ("qweight", "qzeros", "scales")
# For 4 and 8 bits, the value of every byte of a symmetric module's qzeros, in v1 and in v2.
SYMMETRIC_ZERO_BYTES = {4: (0x77, 0x88), 8: (0x7F, 0x80)}


def scales_and_zeros(
    stored: StoredModule, outputs: int, inputs: int, unpack_zeros: Callable[[Tensor], Tensor]
) -> Parts:
    """Reads `scales` and `qzeros`. `unpack_zeros` turns the words of `qzeros` into [groups, outputs or more]."""
    codec, groups = stored.scheme.codec, stored.group_count(inputs)
    tables = {"scales": stored.scales("scales", groups, outputs).T}
    words = stored.get("qzeros", WORDS, groups, math.ceil(outputs / codes_per_word(codec)))
    if codec.zeros:
        return tables | zero_points(unpack_zeros(words)[:, :outputs].T, codec)
    # Symmetric files may hold either version's zero point, whatever their label says.
    zero_bytes = words[:, : outputs // codes_per_word(codec)].flatten().contiguous().view(torch.uint8)
    symmetric = any((zero_bytes == byte).all() for byte in SYMMETRIC_ZERO_BYTES[codec.bits])
    stored.require("qzeros", symmetric, "is not the middle code, though the config says that it is symmetric")
    return tables


def _read(stored: StoredModule, version: int) -> Matrix:
    codec, words = stored.scheme.codec, stored.get("qweight", WORDS, None, None)
    inputs, outputs = len(words) * codes_per_word(codec), words.shape[1]

    def unpack_zeros(zeros: Tensor) -> Tensor:
        if version == 1:  # v1 subtracts its 1s from the packed word, where a 0 borrows from its neighbour
            zeros = zeros + (0x11111111 if codec.bits == 4 else 0x01010101)
        return unpack(zeros, codec)

    def codes(rows: slice, device: torch.device) -> Tensor:
        return unpack(words[:, rows].to(device).T, codec)

    return stored.matrix(inputs, codes, **scales_and_zeros(stored, outputs, inputs, unpack_zeros))


def _scheme(version: int, fields: Config) -> Scheme | None:
    packing = Packing(functools.partial(_read, version=version), SUFFIXES, order="g_idx")
    return integer_scheme(packing, "gptq" if version == 1 else "gptq_v2", (4, 8), fields)


V1, V2 = functools.partial(_scheme, 1), functools.partial(_scheme, 2)


def integer_scheme(packing: Packing, label: str, supported_bits: tuple[int, ...], fields: Config) -> Scheme | None:
    """Returns the scheme that GPTQ-style fields describe, or None for a 16-bit module."""
    if (bits := fields["bits"]) >= 16:
        return None
    if bits not in supported_bits:
        raise unsupported(f"{bits}-bit weights in {label}'s packing")
    group, zeros = group_size(fields["group_size"]), not fields.get("sym", True)
    codec = (Int4 if bits == 4 else Int8)(group, zeros, ordered=bool(group and fields.get("desc_act")))
    return Scheme(packing, codec.with_scales_in(torch.float16))


def plan_with_overrides(scheme: Callable[[Config], Scheme | None], config: Config) -> Plan:
    """Applies gptqmodel's `dynamic` patterns, which override a module's fields or, with the prefix "-:", skip it."""
    plan = Plan(scheme(config))
    for pattern, changes in (config.get("dynamic") or {}).items():
        rule = None if pattern.startswith("-:") else scheme({**config, **changes})
        plan.add("^(?:" + re.sub(r"^[+-]:", "", pattern) + ")", rule)
    return add_skipped_modules(plan, config)


def _plan(config: Config) -> Plan:
    label = config.get("checkpoint_format") or config.get("format") or "gptq"
    if label not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
        raise unsupported(f"GPTQ weights that were repacked for {'marlin' if 'gptq' in label else label}")
    return plan_with_overrides(V1 if label == "gptq" else V2, config)


METHODS = {"gptq": _plan}
