"""Quantises 16-bit weights by rounding to nearest, with no calibration data, on the device that holds them."""

import torch
from torch import Tensor

from sglang_xpu.weights.codec import Codec, Parts
from sglang_xpu.weights.codecs.fp8 import Fp8
from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.codecs.int8 import Int8
from sglang_xpu.weights.plan import Plan
from sglang_xpu.weights.stored import Scheme

ROUNDED = {"int4": Int4(128), "fp8": Fp8()}  # the values of --quantization that quantise a checkpoint as it loads
# Under either flag the head takes int8. fp8 has three bits of mantissa, which add several times as much perplexity.
HEAD = Scheme(None, Int8())
# Each candidate scale maps a group's weight of largest magnitude to one of these, before rounding and clamping. They
# are negative because int4 has -8 but not +8, so the scale carries the sign.
PEAKS: tuple[float, ...] = (-7.0, -7.5, -8.0, -8.5, -9.0)
LARGEST_FP8 = 448.0


def plan(flag: str) -> Plan:
    """Returns the plan that quantises a 16-bit checkpoint as it loads, for this value of --quantization."""
    return Plan(Scheme(None, ROUNDED[flag]))


def rounded(values: Tensor, codec: Codec) -> Parts:
    """Quantises `values`, which is [outputs, inputs] in the model's dtype, to int4, int8 or fp8."""
    if isinstance(codec, Int4):
        return _int4(values, codec.group)
    return _fp8(values.float()) if isinstance(codec, Fp8) else _int8(values.float())


def _int8(values: Tensor) -> Parts:
    """Each row takes the smallest scale that clips nothing, so no weight moves by more than half its scale."""
    lowest, highest = values.aminmax(dim=1, keepdim=True)
    scales = torch.maximum(_divide_exactly(lowest, -128), _divide_exactly(highest, 127))
    return {"codes": _safe_divide(values, scales).round_().to(torch.int8), "scales": scales}


def _fp8(values: Tensor) -> Parts:
    scales = _divide_exactly(values.abs().amax(1, keepdim=True), LARGEST_FP8)
    codes = _safe_divide(values, scales).clamp_(-LARGEST_FP8, LARGEST_FP8).to(torch.float8_e4m3fn)
    return {"codes": codes.view(torch.uint8), "scales": scales}


def _int4(values: Tensor, group: int) -> Parts:
    """For each of `PEAKS`, rounds each group and fits a least-squares scale. Keeps the scale of least error."""
    groups = values.float().unflatten(1, (-1, group))
    peak = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    best, best_explained = peak, torch.full_like(peak, -1)
    for scaled_peak in PEAKS:
        codes = _nearest_codes(groups, _divide_exactly(peak, scaled_peak))
        dot = (codes * groups).sum(2, keepdim=True)
        scales = _safe_divide(dot, codes.square_().sum(2, keepdim=True))
        explained = dot * scales  # the squared error is the sum of the squared weights minus this
        best = torch.where(explained > best_explained, scales, best)
        best_explained = torch.maximum(explained, best_explained)
    scales = best.to(values.dtype)
    codes = _nearest_codes(groups, scales).add_(Int4.middle).to(torch.uint8).flatten(1)
    return {"codes": codes, "scales": scales[..., 0]}


def _nearest_codes(groups: Tensor, scales: Tensor) -> Tensor:
    return _safe_divide(groups, scales).round_().clamp_(-8, 7)


def _divide_exactly(values: Tensor, number: float) -> Tensor:
    """Divides by a tensor, because a GPU multiplies by a scalar's reciprocal and so rounds ties unlike the CPU."""
    return values / torch.full_like(values, number)


def _safe_divide(values: Tensor, by: Tensor) -> Tensor:
    return values / by.masked_fill(by == 0, 1)
