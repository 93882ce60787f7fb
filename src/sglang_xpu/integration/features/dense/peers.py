"""Intel's compiled kernels, called as SGLang calls them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import sgl_kernel as wheel
from torch import Tensor

from sglang_xpu.integration.core import stand_in
from sglang_xpu.integration.core.peers import Call, Peer


def _rms(x: Tensor, weight: Tensor, eps: float, shift: float) -> Call:
    return partial(wheel.gemma_rmsnorm if shift else wheel.rmsnorm, x, weight, eps)


def _add_rms(x: Tensor, residual: Tensor, weight: Tensor, eps: float, shift: float) -> Call:
    return partial(wheel.gemma_fused_add_rmsnorm if shift else wheel.fused_add_rmsnorm, x, residual, weight, eps)


def _activation(x: Tensor, out: Tensor, function: str) -> Call:
    return partial(getattr(wheel, f"{function}_and_mul"), x, out)


def _store(**tensors: Any) -> Call:
    return partial(wheel.store_cache_xpu, *map(tensors.get, ("k", "v", "k_cache", "v_cache", "slots")))


def peers() -> Iterator[Peer]:
    if not stand_in.installed():
        yield Peer("norm.rms", "intel_xpu", _rms)
        yield Peer("norm.add_rms", "intel_xpu", _add_rms)
        yield Peer("activation", "intel_xpu", _activation)
        yield Peer("kv_cache", "intel_xpu", _store)
