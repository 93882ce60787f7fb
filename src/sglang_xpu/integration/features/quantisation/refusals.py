"""Refuses the formats that we do not read, before any weight is downloaded, and says what to use instead."""

from collections.abc import Callable
from typing import Any

from sglang_xpu.formats import config
from sglang_xpu.formats.scheme import unsupported
from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.integration.features.quantisation.config import NAMES


def _refuse_gguf(model_config: Any, model_path: str, *args: Any, **kwargs: Any) -> None:
    if str(model_path).lower().endswith(".gguf"):
        raise unsupported("weights in the gguf format")


def _verify(verify: Callable[[Any], None], model_config: Any) -> None:
    """SGLang settles the method's name. For one that it does not know, it would offer many that cannot run here."""
    stored = getattr(model_config.hf_config, "quantization_config", None)
    try:
        verify(model_config)
    except ValueError:
        if model_config.quantization in (None, *NAMES):
            raise
    if model_config.quantization not in (None, *NAMES):
        raise unsupported(f"weights in the {model_config.quantization or 'unnamed'} format")
    if model_config.quantization and isinstance(stored, dict):
        config.read({"quant_method": model_config.quantization} | stored)


UNTIL = "A platform lists the quantisation methods that it serves."

SEAMS = (
    Seam(
        "sglang.srt.configs.model_config.ModelConfig.__init__",
        None,
        "before",
        reason="GGUF has no kernels on an XPU, and for many models its configuration cannot be read either.",
        until=UNTIL,
        hook=_refuse_gguf,
        serves="quant",
    ),
    Seam(
        "sglang.srt.configs.model_config.ModelConfig._verify_quantization",
        "self",
        "around",
        reason="SGLang accepts methods that fail on an XPU only once the weights have loaded.",
        until=UNTIL,
        hook=_verify,
        serves="quant",
    ),
)
