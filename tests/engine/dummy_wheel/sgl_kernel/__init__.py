"""In the place of Intel's wheel: what a dense model calls, in plain torch. Any other name only imports."""

import sys
from unittest import mock

import torch

CALLED = set()

sys.modules.update({f"{__name__}.{name}": mock.Mock() for name in ("flash_attn", "mamba")})


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return mock.Mock(side_effect=NotImplementedError(name))


def rmsnorm(x, weight, eps):
    CALLED.add("rmsnorm")
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)


def fused_add_rmsnorm(x, residual, weight, eps):
    CALLED.add("fused_add_rmsnorm")
    x.copy_(rmsnorm(residual.add_(x), weight, eps))


def silu_and_mul(x, out):
    CALLED.add("silu_and_mul")
    gate, up = x.chunk(2, -1)
    return out.copy_(torch.nn.functional.silu(gate) * up)


def store_cache_xpu(k, v, k_cache, v_cache, indices):
    CALLED.add("store_cache_xpu")
    k_cache[indices], v_cache[indices] = k, v
