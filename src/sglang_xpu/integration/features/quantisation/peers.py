"""Marlin, which is SGLang's int4 product on CUDA. On an XPU SGLang calls oneDNN, which is one of our providers."""

import functools
from collections.abc import Iterator

import torch
from sglang.kernels.ops.gemm.gptq_marlin import gptq_marlin_gemm
from sglang.kernels.ops.quantization.gptq_marlin_repack import gptq_marlin_repack
from sglang.srt.layers.quantization.marlin_utils import marlin_permute_scales
from torch import Tensor

from sglang_xpu import device
from sglang_xpu.integration.core.marlin import INT4
from sglang_xpu.integration.core.peers import Call, Peer
from sglang_xpu.ops.quant.layout import Format, Weight


def _marlin(x: Tensor, weight: Weight) -> Call | None:
    if weight.format != Format("int4", 128) or weight.bias is not None:
        return None
    sizes, locks = (weight.columns, weight.outputs), x.new_zeros(device.current().cores, dtype=torch.int32)
    codes = gptq_marlin_repack(weight.codes.view(torch.int32).T.contiguous(), locks[:0], *sizes, 4)
    packed = codes, marlin_permute_scales(weight.scales, *sizes, 128), None, None, None, None, locks
    return functools.partial(gptq_marlin_gemm, x, None, *packed, INT4, len(x), *sizes[::-1], use_fp32_reduce=True)


def peers() -> Iterator[Peer]:
    if device.current().kind == "cuda":
        yield Peer("quant.int4", "marlin", _marlin)
