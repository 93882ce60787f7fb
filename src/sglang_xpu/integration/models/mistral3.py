"""Two faults of SGLang's in Mistral's third generation, one for long contexts and one for tied weights."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from sglang_xpu.integration.core.feature import Feature
from sglang_xpu.integration.core.seam import Seam

NAMES = "Ministral3ForCausalLM", "Mistral3ForConditionalGeneration"
FEATURE = Feature("Mistral 3 as transformers computes it", lambda launch: launch.name in NAMES)


def _scale_past_the_original_length(model: Any, model_config: Any, *args: Any, **kwargs: Any) -> None:
    for module in model.modules():
        if type(module).__name__ == "Ministral3Attention" and module.llama_4_scaling_beta:
            rope = model_config.hf_text_config.rope_parameters
            module.max_position_embeddings = rope["original_max_position_embeddings"]


def _with_head(model: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """The outer configuration's default is to tie, so transformers ties only where the checkpoint has no head."""
    embedding = None
    for name, weight in weights:
        model.xpu_has_head = getattr(model, "xpu_has_head", False) or "lm_head." in name
        embedding = weight if name.endswith("embed_tokens.weight") else embedding
        yield name, weight
    if embedding is not None and model.config.tie_word_embeddings and not model.xpu_has_head:
        yield "language_model.lm_head.weight", embedding


def _load(load: Callable[..., Any], model: Any, weights: Iterable[tuple[str, Tensor]]) -> Any:
    return load(model, _with_head(model, weights))


SEAMS = (
    Seam(
        "sglang.srt.model_loader.loader._initialize_model",
        "model_config, load_config, quant_config",
        "after",
        reason="SGLang scales queries past max_position_embeddings, where the model does so past its original length.",
        until="Ministral3Attention reads original_max_position_embeddings.",
        hook=_scale_past_the_original_length,
    ),
    Seam(
        f"sglang.srt.models.mistral.{NAMES[1]}.load_weights",
        "self, weights",
        "around",
        reason="If only the outer configuration ties lm_head, SGLang leaves it without values.",
        until="SGLang reads tie_word_embeddings where transformers does.",
        hook=_load,
    ),
)
