"""Routing, the align and the sum in torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from sglang_xpu.ops.moe.layout import Rule, ungrouped

SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
}


def _ranked(merits: Tensor) -> Tensor:
    """Unlike topk, a stable sort settles ties the same way on every run."""
    return merits.argsort(dim=1, descending=True, stable=True)


def _within_best_groups(merits: Tensor, rule: Rule, leaders: int) -> Tensor:
    groups = merits.nan_to_num(-3e38).unflatten(1, (rule.groups, -1))
    dropped = _ranked(groups.topk(min(leaders, groups.shape[2])).values.sum(2))[:, rule.kept :]
    return groups.scatter(1, dropped[..., None].expand(-1, -1, groups.shape[2]), -torch.inf).flatten(1)


def select(
    logits: Tensor, weights: Tensor, routes: Tensor, rule: Rule, bias: Tensor | None, scale: float, shared_weight: float
) -> None:
    logits, experts, top_k = logits.float(), logits.shape[1], routes.shape[1] - rule.shared
    rule.check(experts, top_k)
    scores = SCORES[rule.score](logits)
    merits = logits if bias is None else scores + bias
    if rule.kept < rule.groups:
        merits = _within_best_groups(merits, rule, 1 if bias is None else 2)
    best = _ranked(merits)[:, :top_k]
    chosen = scores.gather(1, best)
    routes[:, :top_k] = best
    weights[:, :top_k] = scale * (chosen / (chosen.sum(1, keepdim=True) + 1e-20) if rule.renormalize else chosen)
    if rule.shared:
        routes[:, top_k:] = torch.arange(experts, experts + rule.shared, device=routes.device)
        weights[:, top_k:].fill_(shared_weight)


def route(
    logits: Tensor, weights: Tensor, routes: Tensor, sigmoid: bool, renormalize: bool, bias: Tensor | None, scale: float
) -> None:
    select(logits, weights, routes, ungrouped(sigmoid, renormalize), bias, scale, 0.0)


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
