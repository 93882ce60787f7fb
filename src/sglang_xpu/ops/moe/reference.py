"""Routing, the align and the sum, one token at a time."""

import torch
from torch import Tensor

from sglang_xpu.ops.core.tiles import cdiv


def route(
    logits: Tensor, weights: Tensor, routes: Tensor, sigmoid: bool, renormalize: bool, bias: Tensor | None, scale: float
) -> None:
    for token, logit in enumerate(logits.double()):
        scores = logit.sigmoid() if sigmoid else logit.softmax(0)
        merits = (scores if bias is None else scores + bias).tolist()
        best = sorted(range(len(merits)), key=merits.__getitem__, reverse=True)[: routes.shape[1]]
        routes[token] = torch.tensor(best)
        weights[token] = scale * scores[best] / (scores[best].sum() if renormalize else 1)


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


def align(routes: Tensor, experts: int, block: int, rows: Tensor, owners: Tensor, total: Tensor) -> None:
    """Pairs with no expert get blocks of their own, marked -1, for which SGLang's expert kernel writes zeros."""
    groups: dict[int, list[int]] = {}
    for pair, expert in enumerate(routes.flatten().tolist()):
        groups.setdefault(expert if 0 <= expert < experts else -1, []).append(pair)
    total[0] = lay_out(groups, block, routes.numel(), rows, owners)


def scaled_sum(x: Tensor, out: Tensor, scale: float) -> None:
    out.copy_(scale * x.double().sum(1))
