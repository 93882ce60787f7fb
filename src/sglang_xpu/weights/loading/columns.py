"""Cuts this rank's columns from a matrix, in the order and the groups that its segment has."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_xpu.weights.codec import Codec, Part, Parts
from sglang_xpu.weights.matrix import Matrix
from sglang_xpu.weights.refusal import Refusal


class Arrangement(NamedTuple):
    """Maps a range of a matrix's input columns to the columns of a segment."""

    matrix: Matrix
    codec: Codec  # the segment's
    order: Tensor  # [columns]: the input, counted within that range, that each column holds
    padding: Tensor  # [columns]: true where the column is padding
    picks: dict[str, slice | Tensor]  # for each part, the values that the segment takes from a row of the matrix

    def read(self, rows: slice, device: torch.device) -> Parts:
        """Returns these rows of the matrix as the segment's parts."""
        self.matrix.uses.add("codes")
        stored = self.codec.adopt(self.matrix.codec, self.matrix.read(rows, device))
        parts = {
            name: stored[name][:, pick] if isinstance(pick, slice) else stored[name].index_select(1, pick.to(device))
            for name, pick in self.picks.items()
        }
        return self.codec.blank(parts, self.padding.to(device)) if self.padding.any() else parts


def arrange(matrix: Matrix, inputs: slice, codec: Codec, columns: int) -> Arrangement:
    """Maps the matrix's columns `inputs` to a segment that has `columns` columns.

    If `codec.ordered`, the inputs are sorted by group, and each group is padded to a multiple of `codec.group`.
    """
    misfit = Refusal(f"the groups of {matrix.name} do not fit its layer, which holds {codec}.")
    sources = targets = torch.arange(inputs.stop - inputs.start)  # input `sources[i]` goes to column `targets[i]`
    if codec.ordered:
        groups, sources = matrix.positions(matrix.codec.group)[inputs].sort(stable=True)
        padding = -groups.bincount() % codec.group
        targets = targets + (padding.cumsum(0) - padding)[groups]
    if targets[-1] >= columns:
        raise misfit

    def pick(part: Part, stored_span: int) -> slice | Tensor:
        """Returns where, in a stored row of this part, each of the segment's values is."""
        if not codec.ordered and matrix.groups is None and part.span == stored_span:
            first, offset = divmod(inputs.start, part.span or matrix.inputs)
            if not (part.span and offset):
                return slice(first, first + part.width(columns))
        wanted, places = matrix.positions(stored_span)[inputs][sources], targets // (part.span or columns)
        picked = wanted.new_zeros(part.width(columns))
        picked[places] = wanted
        if not torch.equal(picked[places], wanted):  # columns that share a value here have different ones there
            raise misfit
        return picked

    # The parts as `Codec.adopt` returns them: in the segment's format, but the matrix's groups.
    adopted = dataclasses.replace(codec, group=matrix.codec.group, block=matrix.codec.block).parts(torch.float32)
    picks = {name: pick(part, adopted[name].span) for name, part in codec.parts(torch.float32).items()}
    order = targets.new_full((columns,), -1)
    order[targets] = sources
    return Arrangement(matrix, codec, order.clamp(min=0).int(), order < 0, picks)
