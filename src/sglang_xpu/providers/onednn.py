"""Offers oneDNN's int4 matmul, which comes with torch's XPU build. It reads the same weights as our kernels.

oneDNN takes a row's codes in the order in which they are stored, and our layout interleaves the columns within each
block of 64. So the columns of x are interleaved to match, and a group must be whole blocks.
"""

import functools

import torch
from torch import Tensor

from sglang_xpu import settings
from sglang_xpu.device import Device
from sglang_xpu.ops.core import invariance
from sglang_xpu.ops.core.cases import Case, Maker
from sglang_xpu.ops.core.op import Op
from sglang_xpu.ops.matmul.spec import op_name
from sglang_xpu.providers.offers import Offer, hookimpl
from sglang_xpu.weights.codec import Codec
from sglang_xpu.weights.weight import Segment

NAME, OP = "onednn", "quant.int4"
BLOCK, SLICE = 64, 16  # in columns: see `weights.layouts.Plane`


@hookimpl
def sglang_xpu_offer(op: Op, device: Device) -> Offer | None:
    if op.name != OP or device.kind != "xpu":
        return None
    return Offer(NAME, linear, "oneDNN's sums can differ from run to run" if invariance.wanted() else None, priority=25)


def declines(case: Case) -> str | None:
    """Returns why oneDNN cannot run this case, or None if it can."""
    weight = case.build(Maker("meta", case.dtype))["weight"]
    if case.dtype == torch.float32:
        return "oneDNN's int4 matmul takes only 16-bit inputs"
    return _why_unreadable(weight)


def _why_unreadable(weight: Segment) -> str | None:
    if weight.codec.group % BLOCK or weight.columns % (weight.codec.group or BLOCK):
        return f"oneDNN's int4 matmul needs whole groups of {BLOCK} inputs or more"
    return None


def needs_rounded_scales(codec: Codec) -> bool:
    """Returns whether oneDNN may serve a dense layer in this codec. It takes scales only in the model's dtype."""
    return op_name(codec) == OP and codec.group % BLOCK == 0 and settings.device_kind() == "xpu"


@functools.cache
def _symmetric_zero_points(shape: torch.Size, device: torch.device) -> Tensor:
    """Returns zero points of 8, the middle of uint4, for a symmetric layer. oneDNN has no mode without zero points.

    Layers of one shape share the tensor. An eager step creates it before any graph is captured.
    """
    return torch.full(shape, 8, dtype=torch.int8, device=device)


def _interleaved(x: Tensor) -> Tensor:
    """Returns a copy with its last dimension in the order of the stored codes."""
    return x.unflatten(-1, (-1, BLOCK // SLICE, SLICE)).mT.flatten(-3)


def linear(x: Tensor, weight: Segment) -> Tensor:
    if why := _why_unreadable(weight):
        raise RuntimeError(f"{why}.")
    (codes, scales, *_), zeros, order, bias = weight.tensors, weight.tensor("zeros"), weight.order, weight.bias
    scales = scales if weight.rounded_scales is None else weight.rounded_scales
    rows = x.reshape(-1, x.shape[-1])
    rows = _interleaved(rows) if order is None else rows.index_select(1, _interleaved(order))
    if not len(rows):
        return x.new_empty(*x.shape[:-1], weight.outputs)
    zeros = _symmetric_zero_points(scales.shape, scales.device) if zeros is None else zeros
    group = weight.codec.group or weight.columns
    out = torch._weight_int4pack_mm_with_scales_and_zeros(rows, codes.view(torch.int32), group, scales, zeros)
    return (out if bias is None else out.add_(bias)).view(*x.shape[:-1], weight.outputs)
