"""Products with quantised weights, in float64."""

import torch
from torch import Tensor

from sglang_xpu.ops.quant.layout import NIBBLES, Weight

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def values(weight: Weight) -> Tensor:
    """What the codes stand for: [..., outputs, columns]."""
    code, codes = weight.format.code, weight.codes
    if code in NIBBLES:
        codes = torch.stack([codes % 16, codes // 16], -1).flatten(-2)
    if code == "mxfp4":
        codes = torch.tensor([*E2M1, *(-value for value in E2M1)])[codes.long()]
    numbers = (codes.view(torch.float8_e4m3fn) if code == "fp8" else codes).double()
    if weight.scales is None:
        return numbers
    groups = torch.arange(weight.columns) // (weight.format.group or weight.columns)
    zeros = 8 * (code == "int4") if weight.zeros is None else weight.zeros.mT[..., groups].double()
    scales = 2.0 ** (weight.scales.double() - 127) if code == "mxfp4" else weight.scales.double()
    return (numbers - zeros) * scales.mT[..., groups]


def exact(x: Tensor, weight: Weight) -> Tensor:
    out = (x if weight.order is None else x[..., weight.order.long()]).double() @ values(weight).T
    return out if weight.bias is None else out + weight.bias


def linear(x: Tensor, weight: Weight) -> Tensor:
    """[..., inputs] to [..., outputs]."""
    return exact(x, weight).to(x.dtype)
