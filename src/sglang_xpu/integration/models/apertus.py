"""Keeps the parameters of Apertus's activation in the model's type. SGLang's are bfloat16 whatever that is."""

from typing import Any

from sglang_xpu.integration.core.feature import Feature
from sglang_xpu.integration.core.seam import Seam

FEATURE = Feature("Apertus's activation in the model's type", lambda launch: launch.name == "ApertusForCausalLM")


def _convert(model: Any, model_config: Any, *args: Any, **kwargs: Any) -> None:
    for module in model.modules():
        if type(module).__name__ == "XIELU":
            module.to(model_config.dtype)


SEAMS = (
    Seam(
        "sglang.srt.model_loader.loader._initialize_model",
        "model_config, load_config, quant_config",
        "after",
        reason="In float32 or float16, the activation would be computed with bfloat16's precision.",
        until="Apertus gives XIELU the model's type.",
        hook=_convert,
    ),
)
