"""Intel's compiled kernels, called as SGLang calls them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import sgl_kernel as wheel
from torch import Tensor

from sglang_xpu.host import stand_in
from sglang_xpu.host.peers import Call, Peer
from sglang_xpu.host.peers.gdn import conv_decode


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
    scratch = rows.new_empty(experts + 2)
    return partial(wheel.moe_align_block_size, routes, experts + 1, block, rows, owners, total, scratch, True)


def _sum(x: Tensor, out: Tensor, scale: float) -> Call:
    return partial(wheel.moe_sum_reduce, x, out, scale)


def _conv_decode(**arguments: Any) -> Call:
    from sgl_kernel.mamba import causal_conv1d_update_xpu  # here, so that a wheel without it loses only this cell

    return conv_decode(causal_conv1d_update_xpu, **arguments)


PREPARE: dict[str, Any] = {
    "norm.rms": _rms,
    "norm.add_rms": _add_rms,
    "activation": _activation,
    "kv_cache": _store,
    "moe.route": _route,
    "moe.align": _align,
    "moe.sum": _sum,
    "conv.decode": _conv_decode,
}


def peers() -> Iterator[Peer]:
    if not stand_in.installed():
        yield from (Peer(op, "intel_xpu", prepare) for op, prepare in PREPARE.items())
