"""Rounds 16-bit weights without any data, on whichever device they are."""

import torch
from torch import Tensor

from sglang_xpu.formats.matrix import pack_nibbles
from sglang_xpu.ops.quant.layout import Format, Weight

# The codes that a group's largest weight may stand at. There is a code for -8 but none for 8, so scales have a sign.
PEAKS: tuple[float, ...] = (-7.0, -7.5, -8.0, -8.5, -9.0)
LARGEST_FP8 = 448.0


def rounded(values: Tensor, form: Format) -> Weight:
    """`values` is [outputs, inputs], in the model's type."""
    return _fp8(values.float(), form) if form.code == "fp8" else _int4(values, form)


def _fp8(values: Tensor, form: Format) -> Weight:
    scales = _over(values.abs().amax(1, keepdim=True), LARGEST_FP8)
    codes = _divided(values, scales).clamp_(-LARGEST_FP8, LARGEST_FP8).to(torch.float8_e4m3fn)
    return Weight(form, codes.view(torch.uint8), scales.T)


def _int4(values: Tensor, form: Format) -> Weight:
    """Tries each peak, fits a scale to the codes that it gives, and keeps the scale that leaves the least error."""
    groups = values.float().unflatten(1, (-1, form.group))
    peak = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    best, most = peak, torch.full_like(peak, -1)
    for code in PEAKS:
        codes = _nearest(groups, _over(peak, code))
        overlap = (codes * groups).sum(2, keepdim=True)
        scales = _divided(overlap, codes.square_().sum(2, keepdim=True))
        explained = overlap * scales  # the error is the sum of the squared weights, less this
        best, most = torch.where(explained > most, scales, best), torch.maximum(explained, most)
    scales = best.to(values.dtype)
    codes = _nearest(groups, scales).add_(8).to(torch.uint8).flatten(1)
    return Weight(form, pack_nibbles(codes), scales[..., 0].T)


def _nearest(groups: Tensor, scales: Tensor) -> Tensor:
    return _divided(groups, scales).round_().clamp_(-8, 7)


def _over(values: Tensor, number: float) -> Tensor:
    """Given a plain number, a GPU multiplies by its reciprocal. Ties would then round otherwise than on the CPU."""
    return values / torch.full_like(values, number)


def _divided(values: Tensor, by: Tensor) -> Tensor:
    return values / by.masked_fill(by == 0, 1)
