"""Describes one quantised embedding."""

from dataclasses import dataclass

from sglang_xpu.ops.core.spec import BF16, LLAMA_1B, QWEN3_5, Spec
from sglang_xpu.weights.codec import Codec
from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.codecs.int8 import Int8


@dataclass(frozen=True)
class QuantEmbedding(Spec):
    """An embedding whose quantised weight is [outputs, columns], with a row for each of this rank's tokens."""

    outputs: int
    columns: int
    format: Codec


EXAMPLES = {
    LLAMA_1B: [QuantEmbedding(BF16, 128256, 2048, Int8())],
    QWEN3_5: [QuantEmbedding(BF16, 248320, 2560, Int4(128))],
}
