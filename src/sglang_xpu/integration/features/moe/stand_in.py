"""What an MoE model calls in `sgl_kernel` when SGLang's Triton runner computes the experts."""

from torch import Tensor

from sglang_xpu.providers import serve

__all__ = ["moe_align_block_size", "moe_sum_reduce", "topk_softmax"]

OPS = ("moe.route", "moe.align", "moe.sum")


def topk_softmax(weights: Tensor, routes: Tensor, logits: Tensor, renormalize: bool = False) -> None:
    serve("moe.route")(logits, weights, routes, False, bool(renormalize), None, 1.0)


def moe_align_block_size(
    routes: Tensor,
    buckets: int,
    block: int,
    rows: Tensor,
    owners: Tensor,
    total: Tensor,
    scratch: Tensor,
    pad: bool = False,
    ignore_invalid_expert: bool = False,
) -> None:
    """`buckets` counts the one for pairs with no expert. We always pad, and need no scratch."""
    if ignore_invalid_expert:
        raise NotImplementedError("sglang-xpu keeps pairs that have no expert: use --moe-runner-backend triton.")
    serve("moe.align")(routes, buckets - 1, block, rows, owners, total)


def moe_sum_reduce(x: Tensor, out: Tensor, scale: float) -> None:
    serve("moe.sum")(x, out, float(scale))
