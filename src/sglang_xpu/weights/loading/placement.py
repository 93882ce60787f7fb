"""Chooses how a layer holds its modules on the device: its segments, and the codec and columns of each."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from sglang_xpu.weights.codec import GROUPS, Codec
from sglang_xpu.weights.codecs.plain import PLAIN
from sglang_xpu.weights.refusal import Refusal
from sglang_xpu.weights.stored import Scheme

# The largest group size of a padded shard, and the smallest when quantising at load, to limit the number of scales.
SMALL_GROUP = 32


class Placement(NamedTuple):
    codec: Codec
    columns: int  # more than the shard's inputs if groups may need padding


class Shard(NamedTuple):
    """The input columns of a layer that one rank has."""

    inputs: int
    total_inputs: int  # of all ranks
    dtype: torch.dtype  # the model's


def segments(schemes: Sequence[Scheme | None], sizes: Sequence[int], shard: Shard) -> list[tuple[int, Placement]]:
    """Returns the rows and the placement of each of a linear layer's segments. Equal neighbours are merged.

    `schemes` has one entry for each module that the layer merges, and `sizes` are the rows of the layer's outputs. The
    first module may have several outputs, as Qwen3.5's in_proj_qkv has.
    """
    if len(sizes) < len(schemes):  # the layer does not say where its modules meet
        return [(sum(sizes), common(schemes, shard))]
    surplus = len(sizes) - len(schemes)
    rows = [sum(sizes[: surplus + 1]), *sizes[surplus + 1 :]]
    modules = [(count, common([scheme], shard)) for count, scheme in zip(rows, schemes, strict=True)]
    runs = itertools.groupby(modules, key=lambda module: module[1])
    return [(sum(count for count, _ in run), placement) for placement, run in runs]


def common(schemes: Iterable[Scheme | None], shard: Shard) -> Placement:
    """Returns one placement that holds all these modules exactly. The scheme of a 16-bit module is None.

    If no quantised format holds them all, the codec is `PLAIN`.
    """
    schemes, unquantised = list(schemes), Placement(PLAIN, shard.inputs)
    codecs = {scheme.codec if scheme else PLAIN for scheme in schemes}
    codec = covering(codecs, shard.dtype)
    if codec and not codec.pads and shard.inputs % min(GROUPS):
        raise Refusal(
            f"a layer in {codec.name} has {shard.inputs} inputs on each card, and needs a multiple of {min(GROUPS)}. "
            "Use a smaller --tp-size."
        )
    if codec is None or codec == PLAIN or shard.inputs % 8:  # the kernels need a multiple of 8 columns
        return unquantised
    if not any(scheme and scheme.packing for scheme in schemes):  # rounded at load, in any groups that fit the shard
        group = codec.group and math.gcd(codec.group, shard.inputs)
        return unquantised if 0 < group < SMALL_GROUP else Placement(_regrouped(codec, group), shard.inputs)
    # A group that is longer than a row counts as per-channel, which is 0.
    group = math.gcd(*(stored.group for stored in codecs if stored.group <= shard.total_inputs))
    return _fit_groups(codec, group, shard)


def covering(codecs: Iterable[Codec], dtype: torch.dtype) -> Codec | None:
    """Returns a codec whose codes, zero points and scales can hold those of all these, or None if there is none."""
    codecs = list(codecs)
    names = {codec.name for codec in codecs}
    if not (widest := next((codec for codec in codecs if names <= {codec.name, *codec.widens}), None)):
        return None
    widened = dataclasses.replace(
        widest,
        group=math.gcd(*(codec.group for codec in codecs)),
        zeros=any(codec.zeros for codec in codecs),
        ordered=any(codec.ordered for codec in codecs),
        scale_dtype=None,
        block=math.gcd(*(codec.block for codec in codecs)),
    )
    scales = (codec.parts(dtype).get("scales") for codec in codecs)
    needed = [part.dtype for part in scales if part and part.dtype.is_floating_point]
    if not needed or functools.reduce(torch.promote_types, needed, dtype) == dtype:
        return widened
    return widened.with_scales_in(functools.reduce(torch.promote_types, needed))


def _regrouped(codec: Codec, group: int, ordered: bool = False) -> Codec:
    regrouped = dataclasses.replace(codec, group=group, ordered=ordered, scale_dtype=None)
    return regrouped.with_scales_in(codec.scale_dtype) if codec.scale_dtype else regrouped


def _fit_groups(codec: Codec, group: int, shard: Shard) -> Placement:
    """Chooses a group size that the kernels take, such that no group on the device spans two stored ones."""
    inputs, ordered = shard.inputs, bool(group) and codec.ordered
    if not group or inputs == shard.total_inputs:
        return Placement(_regrouped(codec, group and math.gcd(group, max(GROUPS)), ordered), inputs)
    if not ordered and inputs % min(GROUPS) == 0:
        codec = dataclasses.replace(codec, block=codec.block and math.gcd(codec.block, inputs))
        return Placement(_regrouped(codec, math.gcd(group, max(GROUPS), inputs)), inputs)
    # The shard holds only part of some groups: any with act-order, and otherwise its first and last. Each part is
    # padded to a multiple of `unit`, which only an `ordered` codec can describe.
    unit = math.gcd(group, SMALL_GROUP)
    partial_groups = math.ceil(shard.total_inputs / group) if ordered else 2
    return Placement(_regrouped(codec, unit, ordered=True), (inputs + (unit - 1) * partial_groups) // unit * unit)
