"""gpt-oss's experts, which are stacked in uint8: blocks [experts, N, K / 32, 16] and scales [experts, N, K / 32]."""

import dataclasses

import torch
from torch import Tensor

from sglang_xpu.weights.codecs.mxfp4 import Mxfp4
from sglang_xpu.weights.layouts import unpack_nibbles
from sglang_xpu.weights.matrix import Matrix
from sglang_xpu.weights.plan import Plan
from sglang_xpu.weights.readers._config import Config
from sglang_xpu.weights.stored import BYTES, Packing, Scheme, StoredModule


def _read(stored: StoredModule) -> Matrix:
    blocks = stored.get("blocks", BYTES, None, None, None, 16)
    data, scales = blocks.flatten(2).flatten(0, 1), stored.get("scales", BYTES, *blocks.shape[:3]).flatten(0, 1)
    stored.require("scales", scales.max() < 255, "holds NaN")

    def codes(rows: slice, device: torch.device) -> Tensor:
        return unpack_nibbles(data[rows].to(device))

    return dataclasses.replace(stored.matrix(2 * data.shape[1], codes, scales=scales), experts=len(blocks))


def _plan(config: Config) -> Plan:
    plan = Plan(None)
    plan.add("experts", Scheme(Packing(_read, ("blocks", "scales")), Mxfp4()))
    return plan


METHODS = {"mxfp4": _plan}
