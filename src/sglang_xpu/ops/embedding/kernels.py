"""The lookup in one launch. It loads and decodes a row with the same functions as the matmuls."""

import torch
import triton.language as tl
from torch import Tensor

from sglang_xpu import device
from sglang_xpu.ops.core.launch import Binding, kernel
from sglang_xpu.ops.core.tiles import Tiles, cdiv
from sglang_xpu.ops.matmul.kernels.tables import dequantise, finish
from sglang_xpu.ops.matmul.kernels.tile import load_tile
from sglang_xpu.weights.codec import Codec
from sglang_xpu.weights.weight import Segment

TILES = Tiles("embedding", {"COLUMNS": 512, "num_warps": 2})


@kernel
def embed_tokens(
    out: tl.tensor,
    ids: tl.tensor,
    tensors: tl.tuple,
    order: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    CODEC: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out[t, order[c]] = W[ids[t], c], for `out` [tokens, columns] and W [outputs, columns].

    A program owns COLUMNS columns of one token. Each weight is computed in float32 and rounded once. An id outside the
    weight reads no memory.
    """
    token, step = tl.program_id(0).to(tl.int64), tl.program_id(1)
    n = tl.load(ids + token + tl.arange(0, 1))
    real = (n >= 0) & (n < outputs)
    column = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = column < columns
    if CODEC.numbers is None:
        values = tl.load(tensors[0] + n[:, None] * columns + column, real[:, None] & inside, 0.0)
    else:
        numbers, entries = load_tile(tensors, 0, n, real, step, outputs, columns, CODEC, tl.float32, COLUMNS)
        values = dequantise(numbers, entries, CODEC, tl.float32).reshape(1, COLUMNS)
        values = finish(values, tensors, None, 0, n[:, None], real[:, None], False, outputs, columns, CODEC)
    if order is not None:
        column = tl.load(order + column, inside, 0)
    tl.store(out + token * columns + column, values.to(out.dtype.element_ty), inside)


@device.planned
def _plan(codec: Codec) -> Binding:
    return embed_tokens.bind(CODEC=codec.decoder, **TILES.pick())


def lookup(ids: Tensor, weight: Segment, dtype: torch.dtype) -> Tensor:
    launch, out = _plan(weight.codec), ids.new_empty((*ids.shape, weight.columns), dtype=dtype)
    grid = ids.numel(), cdiv(weight.columns, launch.constants["COLUMNS"])
    launch(grid, out, ids.long().contiguous(), weight.tensors, weight.order, weight.outputs, weight.columns)
    return out
