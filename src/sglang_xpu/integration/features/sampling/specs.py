"""Reads the size of a model's vocabulary."""

from collections.abc import Iterator

from sglang_xpu.integration.core.layers import Layers
from sglang_xpu.ops.core.spec import FP32, Spec
from sglang_xpu.ops.sampling.spec import Vocabulary


def read_specs(layers: Layers) -> Iterator[Spec]:
    if layers.config.is_generation:
        yield Vocabulary(FP32, layers.config.vocab_size)
