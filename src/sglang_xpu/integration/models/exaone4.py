"""Gives Exaone 4's norms of q and k the configuration's epsilon."""

from typing import Any

from sglang_xpu.integration.core.feature import Feature
from sglang_xpu.integration.core.seam import Seam

FEATURE = Feature("Exaone 4's norms", lambda launch: launch.name == "Exaone4ForCausalLM")


def _set_epsilon(model: Any, model_config: Any, *args: Any, **kwargs: Any) -> None:
    for module in model.modules():
        if type(module).__name__ == "Exaone4Attention":
            module.q_norm.variance_epsilon = module.k_norm.variance_epsilon = model_config.hf_text_config.rms_norm_eps


SEAMS = (
    Seam(
        "sglang.srt.model_loader.loader._initialize_model",
        "model_config, load_config, quant_config",
        "after",
        reason="They keep a default of SGLang's, whatever rms_norm_eps says.",
        until="Exaone4DecoderLayer passes it on.",
        hook=_set_epsilon,
    ),
)
