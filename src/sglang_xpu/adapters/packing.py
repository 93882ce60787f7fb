"""Rewrites updates in the one form that the pool holds: one rank, one scale, and whole fused modules."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from sglang_xpu.adapters.layout import Layout, Place, Target
from sglang_xpu.adapters.refusal import MERGE, OTHER_MODEL, Refusal
from sglang_xpu.adapters.update import Update


@dataclass(frozen=True)
class Packed:
    """For each target, a [..., slices * rank, inputs] and b [..., outputs, rank], on the CPU in the model's type.

    Slice s of the target's output gains scale * b[rows of s] @ a[s * rank : (s + 1) * rank]. Lower ranks and the
    slices that the adapter leaves alone are filled with zeros.
    """

    rank: int
    scale: float
    factors: dict[Target, tuple[torch.Tensor, torch.Tensor]]


def pack(updates: Sequence[Update], layout: Layout, max_rank: int | None) -> Packed:
    placed: dict[Target, list[tuple[Update, Place]]] = defaultdict(list)
    served = []
    for update in updates:
        if place := _place(update, layout):
            placed[place.target].append((update, place))
        if place or layout.elsewhere(update.name):
            served.append(update)
    if not served:
        raise Refusal(f"none of its modules, such as {updates[0].name}, can take LoRA in this model. {OTHER_MODEL}")
    widest = max(served, key=lambda update: update.rank)
    if max_rank is not None and widest.rank > max_rank:
        raise Refusal(
            f"{widest.name} has rank {widest.rank}, and the pool holds {max_rank}. "
            f"Start the server with --max-lora-rank {widest.rank}."
        )
    # The kernels apply this scale in float32. Only a module with another one has its b multiplied, and never enlarged.
    scale = max((update.scale for update in served), key=abs) or 1.0
    factors = {target: _fuse(target, parts, widest.rank, scale, layout.dtype) for target, parts in placed.items()}
    return Packed(widest.rank, scale, factors)


def _place(update: Update, layout: Layout) -> Place | None:
    place = layout.find(update.name)
    if place is None:
        # Training on text leaves the b of a vision tower at zero, and such an update does nothing.
        if layout.elsewhere(update.name) or (not update.b.any() and update.a.isfinite().all()):
            return None
        raise Refusal(
            f"it adapts {update.name}, which this model lacks or SGLang cannot apply LoRA to. "
            f"{OTHER_MODEL} If not: {MERGE}"
        )
    experts = [place.target.experts] if place.target.experts else []
    expected = [*experts, update.rank, place.target.inputs], [*experts, place.outputs, update.rank]
    found = list(update.a.shape), list(update.b.shape)
    if found != expected:
        raise Refusal(
            f"the factors of {update.name} have shapes {found[0]} and {found[1]}, where this model needs "
            f"{expected[0]} and {expected[1]}. {OTHER_MODEL}"
        )
    return place


def _fuse(
    target: Target, parts: list[tuple[Update, Place]], rank: int, scale: float, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    slices = [index for _, place in parts for index in range(place.first, place.last)]
    if len(slices) != len(set(slices)):
        names = " and ".join(update.name for update, _ in parts)
        raise Refusal(f"{names} overlap in {target.module}. Save one adapter at a time.")
    full = len(slices) == len(target.widths) and all(update.rank == rank for update, _ in parts)
    allocate = torch.empty if full else torch.zeros
    experts = [target.experts] if target.experts else []
    a = allocate(*experts, len(target.widths) * rank, target.inputs, dtype=dtype, device="cpu")
    b = allocate(*experts, sum(target.widths), rank, dtype=dtype, device="cpu")
    for update, place in parts:
        for index in range(place.first, place.last):
            _copy(a.narrow(-2, index * rank, update.rank), update.a, update.name)
        rows = b.narrow(-2, sum(target.widths[: place.first]), place.outputs).narrow(-1, 0, update.rank)
        _copy(rows, update.b if update.scale == scale else update.b.float() * (update.scale / scale), update.name)
    return a, b


def _copy(destination: torch.Tensor, factor: torch.Tensor, name: str) -> None:
    destination.copy_(factor)
    # A sum is the cheapest pass that no NaN or infinity survives. It can also overflow, hence the second look.
    if math.isfinite(destination.sum().item()) or destination.isfinite().all():
        return
    if factor.isfinite().all():
        raise Refusal(f"the factors of {name} are too large for {destination.dtype}. Serve with --dtype bfloat16.")
    raise Refusal(f"the factors of {name} hold NaN or infinity. Training diverged: use an earlier checkpoint.")
