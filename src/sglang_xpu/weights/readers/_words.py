"""Unpacks integer codes from *words*, which are int32s that hold eight or four codes, the first in the lowest bits."""

import torch
from torch import Tensor

from sglang_xpu.weights.codec import Codec, Parts
from sglang_xpu.weights.codecs._integer import IntegerCodec
from sglang_xpu.weights.layouts import unpack_nibbles


def codes_per_word(codec: Codec) -> int:
    return 32 // codec.bits


def unpack(words: Tensor, codec: Codec) -> Tensor:
    """Unpacks words along the last dimension. 8-bit codes are stored plus 128, and come back signed."""
    data = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    return unpack_nibbles(data) if codec.bits == 4 else (data ^ 128).view(torch.int8)


def zero_points(zeros: Tensor, codec: Codec) -> Parts:
    """Returns the part that holds these zero points, or no part if they are those of a symmetric module."""
    assert isinstance(codec, IntegerCodec)
    return {} if (zeros == codec.middle).all() else {"zeros": zeros.to(torch.int8)}
