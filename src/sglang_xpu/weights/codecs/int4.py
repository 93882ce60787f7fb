"""int4: a weight is (code - zero point) * scale. Codes and zero points are 0 to 15, and the default zero point is 8.

oneDNN's int4 matmul reads the same tensors as our kernels.
"""

import torch

from sglang_xpu.weights.codec import Part
from sglang_xpu.weights.codecs._integer import IntegerCodec
from sglang_xpu.weights.layouts import NIBBLES


class Int4(IntegerCodec):
    name, bits = "int4", 4
    codes, middle, spread = Part(torch.uint8, 1, NIBBLES), 8, 5.0
