"""Intel's compiled kernels, called as SGLang calls them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import sgl_kernel as wheel
from torch import Tensor

from sglang_xpu.integration.core import stand_in
from sglang_xpu.integration.core.peers import Call, Peer


def _route(logits: Tensor, weights: Tensor, routes: Tensor, sigmoid: bool, renormalize: bool, **_: Any) -> Call | None:
    return None if sigmoid else partial(wheel.topk_softmax, weights, routes, logits, renormalize)


def _align(routes: Tensor, experts: int, block: int, rows: Tensor, owners: Tensor, total: Tensor) -> Call:
    scratch = rows.new_empty(experts + 2)
    return partial(wheel.moe_align_block_size, routes, experts + 1, block, rows, owners, total, scratch, True)


def _sum(x: Tensor, out: Tensor, scale: float) -> Call:
    return partial(wheel.moe_sum_reduce, x, out, scale)


def peers() -> Iterator[Peer]:
    if not stand_in.installed():
        yield Peer("moe.route", "intel_xpu", _route)
        yield Peer("moe.align", "intel_xpu", _align)
        yield Peer("moe.sum", "intel_xpu", _sum)
