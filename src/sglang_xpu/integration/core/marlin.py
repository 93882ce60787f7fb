"""The type that Marlin, a peer on CUDA, is asked for. SGLang takes it from NVIDIA's sgl_kernel, which is absent."""

from typing import NamedTuple


class ScalarType(NamedTuple):
    id: int
    size_bits: int


INT4 = ScalarType(4 << 8 | 8 << 17 | 1 << 50, 4)  # 4 bits with a zero of 8
