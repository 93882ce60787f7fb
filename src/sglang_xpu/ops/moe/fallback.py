"""Routing, the align and the sum in torch."""

import torch
from torch import Tensor


def route(
    logits: Tensor, weights: Tensor, routes: Tensor, sigmoid: bool, renormalize: bool, bias: Tensor | None, scale: float
) -> None:
    logits = logits.float()
    scores = logits.sigmoid() if sigmoid else logits.softmax(1)
    # Unlike topk, a stable sort settles ties the same way on every run.
    best = (logits if bias is None else scores + bias).argsort(dim=1, descending=True, stable=True)
    best = best[:, : routes.shape[1]]
    chosen = scores.gather(1, best)
    routes.copy_(best)
    torch.mul(chosen / (chosen.sum(1, keepdim=True) + 1e-20) if renormalize else chosen, scale, out=weights)


def group(
    keys: Tensor, labels: Tensor, slots: int, width: int, block: int, blocks: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts pairs by their key, slot * width + bucket, into `blocks` blocks a slot. A key of slots * width is dropped.

    Gives the pairs [slots, blocks * block], the label of each block's pairs or -1, and the padded lengths [slots].
    A decode batch pays for the number of calls here, not for their size.
    """
    pairs, capacity = keys.numel(), blocks * block
    keys, order = keys.flatten().sort(stable=True)
    # Minus each group's size, after a leading zero. Modulo the block, that is the gap after the group.
    sizes = torch.zeros(slots * width + 2, dtype=torch.int32, device=keys.device)
    sizes[1:].scatter_(0, keys.long(), -1, reduce="add")
    gaps = sizes % block
    totals = (gaps - sizes)[1:-1].view(slots, width).sum(1, dtype=torch.int32)
    gaps[width:-1:width].sub_(totals).add_(capacity)  # a slot's last gap reaches to the next slot
    # A pair moves up by all the gaps before it. The dropped ones land past the end: their number stays on the device.
    places = gaps.cumsum(0).index_select(0, keys).add_(torch.arange(pairs, device=keys.device))
    rows = sizes.new_full((slots * capacity + pairs,), pairs).scatter_(0, places, order.int())[: slots * capacity]
    owners = torch.constant_pad_nd(labels.flatten().int(), (0, 1), -1).index_select(0, rows[::block])
    return rows.view(slots, capacity), owners.view(slots, blocks), totals


def align(routes: Tensor, experts: int, block: int, rows: Tensor, owners: Tensor, total: Tensor) -> None:
    labels = routes.masked_fill(routes.clamp(0, experts - 1) != routes, -1)
    found = group(labels + 1, labels, 1, experts + 1, block, len(owners))
    for out, values in zip((rows, owners, total), found, strict=True):
        out.copy_(values.flatten()[: len(out)])


def scaled_sum(x: Tensor, out: Tensor, scale: float) -> None:
    out.copy_(x.sum(1, dtype=torch.float32).mul_(scale))
