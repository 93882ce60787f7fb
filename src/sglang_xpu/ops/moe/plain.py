"""Routing, the align and the sum in torch."""

import torch
from torch import Tensor

from sglang_xpu.ops.tiles import cdiv


def route_reference(
    logits: Tensor, weights: Tensor, routes: Tensor, sigmoid: bool, renormalize: bool, bias: Tensor | None, scale: float
) -> None:
    for token, logit in enumerate(logits.double()):
        scores = logit.sigmoid() if sigmoid else logit.softmax(0)
        merits = (scores if bias is None else scores + bias).tolist()
        best = sorted(range(len(merits)), key=merits.__getitem__, reverse=True)[: routes.shape[1]]
        routes[token] = torch.tensor(best)
        weights[token] = scale * scores[best] / (scores[best].sum() if renormalize else 1)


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


def lay_out(groups: dict[int, list[int]], block: int, padding: int, rows: Tensor, owners: Tensor) -> int:
    """Writes each expert's pairs in whole blocks, lowest expert first, and returns how many rows that took."""
    rows.fill_(padding)
    owners.fill_(-1)
    used = 0
    for expert, pairs in sorted(groups.items()):
        blocks = cdiv(len(pairs), block)
        rows[used * block :][: len(pairs)] = torch.tensor(pairs)
        owners[used : used + blocks] = expert
        used += blocks
    return used * block


def align_reference(routes: Tensor, experts: int, block: int, rows: Tensor, owners: Tensor, total: Tensor) -> None:
    """Pairs with no expert get blocks of their own, marked -1, for which SGLang's expert kernel writes zeros."""
    groups: dict[int, list[int]] = {}
    for pair, expert in enumerate(routes.flatten().tolist()):
        groups.setdefault(expert if 0 <= expert < experts else -1, []).append(pair)
    total[0] = lay_out(groups, block, routes.numel(), rows, owners)


def group(keys: Tensor, slots: int, width: int, block: int, blocks: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts pairs by their key, slot * width + bucket, into `blocks` blocks a slot. A key of slots * width is dropped.

    Gives the pairs [slots, blocks * block], each block's bucket or -1 [slots, blocks], and the padded lengths [slots].
    """
    pairs, groups, cells = len(keys), slots * width, slots * blocks * block
    keys, order = keys.long().sort(stable=True)
    counts = keys.new_zeros(groups + 1).scatter_add_(0, keys, torch.ones_like(keys))[:groups]
    padded = ((counts + (block - 1)) // block * block).view(slots, width)
    ends = padded.cumsum(1)
    begins = ends - padded + torch.arange(slots, device=keys.device)[:, None] * (blocks * block)
    shifts = begins.flatten() - (counts.cumsum(0) - counts)
    # Dropped pairs all land in one spare cell at the end: leaving them out would need their number on the host.
    shifts = torch.nn.functional.pad(shifts, (0, 1), value=cells)
    places = (shifts[keys] + torch.arange(pairs, device=keys.device)).clamp_(max=cells)
    rows = keys.new_full((cells + 1,), pairs, dtype=torch.int32).scatter_(0, places, order.int())
    owners = rows.new_full((slots * blocks + 1,), -1).scatter_(0, places // block, (keys % width).int())
    return rows[:-1].view(slots, blocks * block), owners[:-1].view(slots, blocks), ends[:, -1].int()


def align(routes: Tensor, experts: int, block: int, rows: Tensor, owners: Tensor, total: Tensor) -> None:
    keys = torch.where((routes >= 0) & (routes < experts), routes + 1, 0).flatten()
    pairs, buckets, length = group(keys, 1, experts + 1, block, len(owners))
    rows.copy_(pairs[0, : len(rows)])
    torch.clamp(buckets[0] - 1, min=-1, out=owners)
    total.copy_(length)


def sum_reference(x: Tensor, out: Tensor, scale: float) -> None:
    out.copy_(scale * x.double().sum(1))


def scaled_sum(x: Tensor, out: Tensor, scale: float) -> None:
    out.copy_(x.sum(1, dtype=torch.float32).mul_(scale))
