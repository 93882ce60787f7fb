"""Turns the blocks of ggml's quantised types into the parts of our codecs, exactly, with torch on any device.

Each type's function takes uint8 blocks [rows, blocks, bytes], and returns parts as [rows, blocks, ...]. The order of a
block's fields is that of its struct in ggml-common.h.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_xpu.weights.codec import Codec, Parts
from sglang_xpu.weights.codecs.codebook_quants import Iq2S, Iq2Xs, Iq2Xxs, Iq3S, Iq3Xxs, codebook_of
from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.codecs.int8 import Int8
from sglang_xpu.weights.codecs.iq1 import Iq1M, Iq1S
from sglang_xpu.weights.codecs.iq4 import Iq4Nl, Iq4Xs
from sglang_xpu.weights.codecs.k_quants import Q2K, Q3K, Q4K, Q5K, Q6K
from sglang_xpu.weights.codecs.legacy_quants import Q41, Q50, Q51
from sglang_xpu.weights.codecs.mxfp4 import Mxfp4


def _fields(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """Splits bytes into fields. Each `run` bytes give their lowest fields, then their next lowest, and so on."""
    runs = data.unflatten(-1, (-1, run))
    return torch.stack([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -2).flatten(-3)


def _as(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Reads bytes as a wider type. They are copied, because a block's fields are not aligned."""
    return (
        data.clone(memory_format=torch.contiguous_format)
        .flatten()
        .view(dtype)
        .view(*data.shape[:-1], data.shape[-1] // dtype.itemsize)
    )


def _half(data: Tensor) -> Tensor:
    return _as(data, torch.float16)


@functools.cache
def _grid(kind: str, device: torch.device) -> Tensor:
    """Returns an IQ type's vectors from the `gguf` package, as int8 [vectors, their length]."""
    from gguf import quants  # it is slow to import, and only the IQ types need it

    source = getattr(quants, kind)
    source.init_grid()
    return torch.tensor(source.grid[0, 0], dtype=torch.int8, device=device)


def _q4_0(blocks: Tensor) -> Parts:
    scale, codes = blocks.split([2, 16], -1)
    return {"codes": _fields(codes, 4, 16), "scales": _half(scale)}


def _q4_1(blocks: Tensor) -> Parts:
    scale, offset, codes = blocks.split([2, 2, 16], -1)
    return {"codes": _fields(codes, 4, 16), "scales": _half(scale), "minimums": -_half(offset)}


def _q5_0(blocks: Tensor) -> Parts:
    scale, high, low = blocks.split([2, 4, 16], -1)
    return {"codes": _fields(low, 4, 16), "high_codes": _fields(high, 1), "scales": _half(scale)}


def _q5_1(blocks: Tensor) -> Parts:
    scale, offset, high, low = blocks.split([2, 2, 4, 16], -1)
    codes = {"codes": _fields(low, 4, 16), "high_codes": _fields(high, 1)}
    return codes | {"scales": _half(scale), "minimums": -_half(offset)}


def _q8_0(blocks: Tensor) -> Parts:
    scale, codes = blocks.split([2, 32], -1)
    return {"codes": codes.view(torch.int8), "scales": _half(scale)}


def _mxfp4(blocks: Tensor) -> Parts:
    scale, codes = blocks.split([1, 16], -1)
    return {"codes": _fields(codes, 4, 16), "scales": scale}


def _q2_k(blocks: Tensor) -> Parts:
    scales, codes, of_block = blocks.split([16, 64, 4], -1)
    return {"codes": _fields(codes, 2, 32), "scales": scales, "block_scales": _as(of_block, torch.int32)}


def _centred(low: Tensor, high: Tensor) -> Tensor:
    """Joins the low four bits and the high two of signed scales."""
    return (low | high << 4).view(torch.int8) - 32


def _q3_k(blocks: Tensor) -> Parts:
    high, low, low_scales, high_scales, of_block = blocks.split([32, 64, 8, 4, 2], -1)
    codes = {"codes": _fields(low, 2, 32), "high_codes": _fields(high, 1, 32)}
    scales = _centred(_fields(low_scales, 4, 8), _fields(high_scales, 2, 4))
    return codes | {"scales": scales, "block_scales": _half(of_block)}


def _scales_and_minimums(head: Tensor) -> Parts:
    """Reads the start of a Q4_K or Q5_K block, which has eight scales and eight minimums of six bits.

    The first four of each have a byte, whose two spare bits are the top bits of the last four.
    """
    of_block, scales, minimums, rest = head.split(4, -1)
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], -1)
    minimums = torch.cat([minimums & 63, rest >> 4 | minimums >> 6 << 4], -1)
    return {"scales": scales | minimums.short() << 8, "block_scales": _as(of_block, torch.int32)}


def _q4_k(blocks: Tensor) -> Parts:
    head, codes = blocks.split([16, 128], -1)
    return {"codes": _fields(codes, 4, 32)} | _scales_and_minimums(head)


def _q5_k(blocks: Tensor) -> Parts:
    head, high, low = blocks.split([16, 32, 128], -1)
    return {"codes": _fields(low, 4, 32), "high_codes": _fields(high, 1, 32)} | _scales_and_minimums(head)


def _q6_k(blocks: Tensor) -> Parts:
    low, high, scales, of_block = blocks.split([128, 64, 16, 2], -1)
    codes = {"codes": _fields(low, 4, 64), "high_codes": _fields(high, 2, 32)}
    return codes | {"scales": scales.view(torch.int8), "block_scales": _half(of_block)}


def _iq4_xs(blocks: Tensor) -> Parts:
    of_block, high_scales, low_scales, codes = blocks.split([2, 2, 4, 128], -1)
    scales = _centred(_fields(low_scales, 4), _fields(high_scales, 2))
    return {"codes": _fields(codes, 4, 16), "scales": scales, "block_scales": _half(of_block)}


def _from_codebook(kind: str, signs: Tensor, indices: Tensor, scales: Tensor, of_block: Tensor) -> Parts:
    """Completes an IQ2 or IQ3 type's parts. `signs` has a byte for 8 columns, and `indices` one for each vector."""
    grid = _grid(kind, signs.device)
    return {
        "codes": _fields(signs, 1),
        "scales": scales.to(torch.uint8),
        "block_scales": _half(of_block),
        "indices": _as(indices, torch.int16 if grid.shape[1] == 8 else torch.int32),
        "codebook": codebook_of(grid).expand(len(signs), -1),
    }


def _with_parity(signs: Tensor) -> Tensor:
    """Adds an eighth sign to seven, such that an even number of them are negative."""
    parity = signs = signs.to(torch.uint8) & 127
    for shift in 4, 2, 1:
        parity = parity ^ parity >> shift
    return signs | parity << 7


def _signs_and_scales(data: Tensor) -> tuple[Tensor, Tensor]:
    """Reads a 32-bit word for each group of an XXS type, which has four times seven signs, and then its scale."""
    words = _as(data, torch.int32)
    return _with_parity(torch.stack([words >> shift for shift in range(0, 28, 7)], -1).flatten(-2)), words >> 28 & 15


def _iq2_xxs(blocks: Tensor) -> Parts:
    of_block, groups = blocks.split([2, 64], -1)
    indices, rest = (half.flatten(-2) for half in groups.unflatten(-1, (8, 2, 4)).unbind(-2))
    signs, scales = _signs_and_scales(rest)
    return _from_codebook("IQ2_XXS", signs, indices, scales, of_block)


def _iq2_xs(blocks: Tensor) -> Parts:
    of_block, vectors, scales = blocks.split([2, 64, 8], -1)
    indices, rest = vectors[..., 0::2], vectors[..., 1::2]  # the rest is an index's ninth bit, and seven signs
    high = rest[..., 0::2] & 1 | (rest[..., 1::2] & 1) << 2
    return _from_codebook("IQ2_XS", _with_parity(rest >> 1), indices, _fields(scales, 4) | high << 4, of_block)


def _iq2_s(blocks: Tensor) -> Parts:
    of_block, indices, signs, high, scales = blocks.split([2, 32, 32, 8, 8], -1)
    return _from_codebook("IQ2_S", signs, indices, _fields(scales, 4) | _fields(high, 4) << 4, of_block)


def _iq3_xxs(blocks: Tensor) -> Parts:
    of_block, indices, rest = blocks.split([2, 64, 32], -1)
    signs, scales = _signs_and_scales(rest)
    return _from_codebook("IQ3_XXS", signs, indices, scales, of_block)


def _iq3_s(blocks: Tensor) -> Parts:
    of_block, indices, high, signs, scales = blocks.split([2, 64, 8, 32, 4], -1)
    scales = _fields(scales, 4).repeat_interleave(2, -1) | _fields(high, 4) << 4
    return _from_codebook("IQ3_S", signs, indices, scales, of_block)


def _triples(words: Tensor) -> Tensor:
    """Returns the four fields of three bits at the bottom of each word."""
    return torch.stack([words >> shift & 7 for shift in range(0, 12, 3)], -1).flatten(-2)


def _iq1_s(blocks: Tensor) -> Parts:
    of_block, low, rest = blocks.split([2, 32, 16], -1)
    words = _as(rest, torch.int16)  # for each group: its indices' high bits, its scale, and the sign of its eighth
    vectors = _grid("IQ1_S", blocks.device)[low | _triples(words).int() << 8]
    signs = (words >> 15 | 1).to(torch.int8)
    codes = vectors.view(*words.shape, 32) * signs[..., None] + 1
    scales = (2 * (words >> 12 & 7) + 1).to(torch.int8) * signs
    return {"codes": codes.view(torch.uint8), "scales": scales, "block_scales": _half(of_block)}


def _iq1_m(blocks: Tensor) -> Parts:
    low, high, rest = blocks.split([32, 16, 8], -1)
    nibbles = _fields(high, 4)  # for each vector: its index's high bits, and the sign of its eighth
    vectors = _grid("IQ1_M", blocks.device)[low | (nibbles & 7).int() << 8]
    is_positive = (1 - (nibbles >> 3))[..., None].expand_as(vectors)
    of_block = rest[..., 1::4] >> 4 | rest[..., 3::4] & 0xF0  # its nibbles are on top of the four words of scales
    codes = {"codes": (vectors + 1).view(torch.uint8), "high_codes": is_positive}
    return codes | {
        "scales": (2 * _triples(_as(rest, torch.int16)) + 1).to(torch.int8),
        "block_scales": _half(of_block),
    }


class BlockType(NamedTuple):
    codec: Codec
    nbytes: int  # of a block
    unpack: Callable[[Tensor], Parts]


TYPES = {
    "Q4_0": BlockType(Int4(32, scale_dtype=torch.float16), 18, _q4_0),
    "Q4_1": BlockType(Q41(), 20, _q4_1),
    "Q5_0": BlockType(Q50(), 22, _q5_0),
    "Q5_1": BlockType(Q51(), 24, _q5_1),
    "Q8_0": BlockType(Int8(32, scale_dtype=torch.float16), 34, _q8_0),
    "MXFP4": BlockType(Mxfp4(), 17, _mxfp4),
    "Q2_K": BlockType(Q2K(), 84, _q2_k),
    "Q3_K": BlockType(Q3K(), 110, _q3_k),
    "Q4_K": BlockType(Q4K(), 144, _q4_k),
    "Q5_K": BlockType(Q5K(), 176, _q5_k),
    "Q6_K": BlockType(Q6K(), 210, _q6_k),
    "IQ4_NL": BlockType(Iq4Nl(), 18, _q4_0),
    "IQ4_XS": BlockType(Iq4Xs(), 136, _iq4_xs),
    "IQ3_S": BlockType(Iq3S(), 110, _iq3_s),
    "IQ3_XXS": BlockType(Iq3Xxs(), 98, _iq3_xxs),
    "IQ2_S": BlockType(Iq2S(), 82, _iq2_s),
    "IQ2_XS": BlockType(Iq2Xs(), 74, _iq2_xs),
    "IQ2_XXS": BlockType(Iq2Xxs(), 66, _iq2_xxs),
    "IQ1_S": BlockType(Iq1S(), 50, _iq1_s),
    "IQ1_M": BlockType(Iq1M(), 56, _iq1_m),
}


def codec(kind: str, run: int = 256) -> Codec:
    """Returns the codec that holds a type, such that no value is shared beyond `run` columns, a multiple of 32."""
    whole = TYPES[kind].codec
    return dataclasses.replace(whole, block=whole.block and math.gcd(whole.block, run))


def unpack(kind: str, raw: Tensor, run: int = 256) -> Parts:
    """Returns the parts of `codec(kind, run)` for whole rows of a tensor, given as uint8 [rows, bytes]."""
    whole, nbytes, unpack_blocks = TYPES[kind]
    parts = {name: values.flatten(1) for name, values in unpack_blocks(raw.unflatten(1, (-1, nbytes))).items()}
    if (block := codec(kind, run).block) != whole.block:
        parts["block_scales"] = parts["block_scales"].repeat_interleave(whole.block // block, 1)
    return parts
