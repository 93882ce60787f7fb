"""The norm, activation, KV cache write and MoE kernels of Intel's wheel, called as SGLang calls them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import sgl_kernel as wheel
from torch import Tensor

from sglang_xpu.integration.core import stand_in
from sglang_xpu.integration.peers import Call, Peer


def _rms(x: Tensor, weight: Tensor, eps: float, shift: float) -> Call:
    return partial(wheel.gemma_rmsnorm if shift else wheel.rmsnorm, x, weight, eps)


def _add_rms(x: Tensor, residual: Tensor, weight: Tensor, eps: float, shift: float) -> Call:
    return partial(wheel.gemma_fused_add_rmsnorm if shift else wheel.fused_add_rmsnorm, x, residual, weight, eps)


def _activation(x: Tensor, out: Tensor, function: str) -> Call:
    return partial(getattr(wheel, f"{function}_and_mul"), x, out)


def _store(**tensors: Any) -> Call:
    return partial(wheel.store_cache_xpu, *map(tensors.get, ("k", "v", "k_cache", "v_cache", "slots")))


def _route(logits: Tensor, weights: Tensor, routes: Tensor, sigmoid: bool, renormalize: bool, **_: Any) -> Call | None:
    return None if sigmoid else partial(wheel.topk_softmax, weights, routes, logits, renormalize)


def _align(routes: Tensor, experts: int, block: int, rows: Tensor, owners: Tensor, total: Tensor) -> Call:
    # SGLang too passes one expert more than there are, and room for the prefix sums of that many.
    scratch, pad_rows = rows.new_empty(experts + 2), True
    return partial(wheel.moe_align_block_size, routes, experts + 1, block, rows, owners, total, scratch, pad_rows)


def _sum(x: Tensor, out: Tensor, scale: float) -> Call:
    return partial(wheel.moe_sum_reduce, x, out, scale)


def peers() -> Iterator[Peer]:
    if not stand_in.installed():
        yield Peer("norm.rms", "intel_xpu", _rms)
        yield Peer("norm.add_rms", "intel_xpu", _add_rms)
        yield Peer("activation", "intel_xpu", _activation)
        yield Peer("kv_cache", "intel_xpu", _store)
        yield Peer("moe.route", "intel_xpu", _route)
        yield Peer("moe.align", "intel_xpu", _align)
        yield Peer("moe.sum", "intel_xpu", _sum)
