"""AWQ's `gemm` packing. qweight is [K, N / 8], and qzeros and scales are as in GPTQ v2.

A word of qweight or qzeros holds the outputs 0, 2, 4, 6, 1, 3, 5 and 7, from its lowest bits up.
"""

import math

import torch
from torch import Tensor

from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.matrix import Matrix
from sglang_xpu.weights.plan import Plan
from sglang_xpu.weights.readers import gptq
from sglang_xpu.weights.readers._config import Config
from sglang_xpu.weights.readers._words import unpack
from sglang_xpu.weights.refusal import unsupported
from sglang_xpu.weights.stored import WORDS, Packing, Scheme, StoredModule

POSITIONS = [0, 4, 1, 5, 2, 6, 3, 7]  # the place in a word of each of its outputs


def _unpack(words: Tensor) -> Tensor:
    return unpack(words, Int4()).unflatten(1, (-1, 8))[..., POSITIONS].flatten(1)


def _read(stored: StoredModule) -> Matrix:
    words = stored.get("qweight", WORDS, None, None)
    inputs, outputs = len(words), words.shape[1] * 8

    def codes(rows: slice, device: torch.device) -> Tensor:
        unpacked = _unpack(words[:, rows.start // 8 : math.ceil(rows.stop / 8)].to(device))
        return unpacked.T[rows.start % 8 :][: rows.stop - rows.start]

    return stored.matrix(inputs, codes, **gptq.scales_and_zeros(stored, outputs, inputs, _unpack))


def scheme(fields: Config) -> Scheme | None:
    return gptq.integer_scheme(Packing(_read, gptq.SUFFIXES, order="g_idx"), "awq", (4,), fields)


def _plan(config: Config) -> Plan:
    if (version := (config.get("version") or config.get("format") or "gemm").lower()) != "gemm":
        raise unsupported(f"AWQ weights in the {version} packing, not gemm")
    older = {new: config[old] for new, old in (("bits", "w_bit"), ("group_size", "q_group_size")) if old in config}
    fields = {**older, **config, "sym": not config.get("zero_point", True), "desc_act": False}
    return gptq.plan_with_overrides(scheme, fields)


METHODS = {"awq": _plan}
