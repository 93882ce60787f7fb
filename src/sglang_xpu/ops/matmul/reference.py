"""Quantised matmuls in float64, and bounds on a kernel's rounding error."""

import torch
from torch import Tensor

from sglang_xpu.ops.core.estimate import Estimate, rounding_error
from sglang_xpu.weights.weight import Segment


def values(weight: Segment) -> Tensor:
    """Returns the dequantised weights, [..., outputs, columns]."""
    return weight.decode(dtype=torch.float64)


def exact(x: Tensor, weight: Segment) -> Tensor:
    out = (x if weight.order is None else x[..., weight.order.long()]).double() @ values(weight).T
    return out if weight.bias is None else out + weight.bias


def linear(x: Tensor, weight: Segment) -> Tensor:
    """Maps x of [..., inputs] to [..., outputs]."""
    return exact(x, weight).to(x.dtype)


def _decoded(weight: Segment, dtype: torch.dtype) -> Estimate:
    """Returns the dequantised weights with their rounding errors.

    The tile kernel rounds each weight to the model's dtype, and oneDNN rounds it to float16 first. Plain weights are
    exact. For them, this error stands for that of a library's matmul, which may keep partial sums in 16 bits.
    """
    dequantised = values(weight).float()
    error = rounding_error(dequantised, dtype)
    if dtype == torch.bfloat16:
        error = error.maximum(rounding_error(dequantised, torch.float16))
    if (terms := weight.codec.cancelling(weight.read())) is not None:  # these suffer a few float32 roundings
        error += terms.repeat_interleave(weight.codec.group or weight.columns, -1)[..., : weight.columns] * 2**-22
    return Estimate(dequantised, error.square_())


def _ordered(x: Estimate, weight: Segment) -> Estimate:
    return x if weight.order is None else Estimate(*(field[..., weight.order.long()] for field in x))


def estimate(x: Estimate, weight: Segment, dtype: torch.dtype) -> Estimate:
    """Returns the result of `linear` with its errors, for use as a step of a longer op."""
    out = _ordered(x, weight).linear(_decoded(weight, dtype)).rounded(dtype)
    return out if weight.bias is None else out.plus(Estimate.exact(weight.bias)).rounded(dtype)


def bounds(x: Tensor, weight: Segment) -> Tensor:
    """Returns the allowed error of each element of `linear`.

    No result can be off by more than three roundings of each term, which is proportional to the sum of |x||w|. That
    bound is tight for a sum of few terms. In a long sum the errors cancel, and the bound of `Estimate` is smaller. The
    result is also rounded before its bias is added, after that, and in the reference.
    """
    inputs, weights = _ordered(Estimate.exact(x), weight), _decoded(weight, x.dtype)
    out = inputs.linear(weights)
    of_terms = out.tolerance().minimum(3 * inputs.value.abs() @ weights.variance.sqrt().T)
    biased = out.value if weight.bias is None else out.value + weight.bias
    return of_terms + rounding_error(out.value, x.dtype) + 2 * rounding_error(biased, x.dtype)
