"""Lets gpt-oss's attention stay quantised. Its published checkpoint has 16 bits there, but its GGUF files do not."""

import contextvars
from collections.abc import Callable
from typing import Any

from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.weights.readers.gguf import METHOD

_layer_quant_config = contextvars.ContextVar[Any]("the quantisation of the layer that is being built", default=None)


def _build_layer(
    build: Callable[..., None], layer: Any, config: Any, layer_id: int, quant_config: Any = None, **more: Any
) -> None:
    earlier = _layer_quant_config.set(quant_config if getattr(quant_config, "method", None) == METHOD else None)
    try:
        build(layer, config, layer_id, quant_config, **more)
    finally:
        _layer_quant_config.reset(earlier)


def _build_attention(build: Callable[..., None], attention: Any, *args: Any, **kwargs: Any) -> None:
    build(attention, *args, **{"quant_config": _layer_quant_config.get()} | kwargs)


REASON = "SGLang gives this model's attention no quantisation config, so its weights would be rounded to 16 bits."
UNTIL = "GptOssDecoderLayer passes its quant_config to its attention."

SEAMS = (
    Seam(
        "sglang.srt.models.gpt_oss.GptOssDecoderLayer.__init__",
        "self, config, layer_id, quant_config, prefix, sliding_window_size",
        "around",
        reason=REASON,
        until=UNTIL,
        hook=_build_layer,
    ),
    Seam("sglang.srt.models.gpt_oss.GptOssAttention.__init__", None, "around", REASON, UNTIL, _build_attention),
)
