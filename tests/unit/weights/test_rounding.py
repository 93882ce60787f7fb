"""Rounding at load beats the usual rule, and survives rows that have nothing to scale by."""

import pytest
import torch

from sglang_xpu.weights.codecs.fp8 import Fp8
from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.codecs.int8 import Int8
from sglang_xpu.weights.readers.rounding import rounded

INT4, FP8 = Int4(128), Fp8()


def values(weights, form, device):
    return form.decode(rounded(weights.to(device), form)).cpu().double()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_int4_leaves_less_error_than_scaling_by_the_largest_weight(device, dtype):
    weights = (0.02 * torch.randn(64, 512)).to(dtype)
    groups = weights.double().view(-1, 128)
    scales = groups.abs().amax(1, keepdim=True) / 7
    usual = ((groups / scales).round() * scales - groups).norm()
    assert (values(weights, INT4, device) - weights).norm() < 0.9 * usual


def test_fp8_keeps_each_weight_within_half_a_step(device):
    weights = (torch.randn(16, 256) * torch.logspace(-4, 2, 16)[:, None]).bfloat16()
    error = (values(weights, FP8, device) - weights).abs()
    assert (error <= weights.double().abs() / 16 + weights.double().abs().amax(1, keepdim=True) / 448 / 1024).all()


def test_int8_keeps_each_weight_within_half_a_step(device):
    """The check of an adapter's saved head relies on this."""
    weights = (torch.randn(16, 256) * torch.logspace(-4, 2, 16)[:, None]).bfloat16()
    weights[:2, :2] = torch.tensor([[1.0, -1.0], [-1.0, 1.0]])
    steps = rounded(weights, Int8())["scales"].double()
    assert (steps <= weights.double().abs().amax(1, keepdim=True) / 126.99).all()
    assert ((values(weights, Int8(), device) - weights).abs() <= 0.5001 * steps).all()


@pytest.mark.parametrize("form", [INT4, FP8, Int8()], ids=str)
def test_zeros_and_extremes_stay_finite(device, form):
    weights = torch.zeros(4, 128, dtype=torch.float16)
    weights[1], weights[2, 0], weights[3, :2] = 6e-8, 65504, torch.tensor([-65504, 65504])
    found = values(weights, form, device)
    assert found.isfinite().all() and not found[0].any() and (found - weights).abs().max() <= 65504 / 8
