"""Corrects SGLang's ModelConfig in two ways.

A checkpoint's own Python code runs only with --trust-remote-code. And if the checkpoint has no weights for its vision
tower, multimodal input is turned off.
"""

import inspect
import logging
from typing import Any

import transformers
from sglang.srt.model_loader.weight_utils import inspect_safetensors_tensor_names

from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.weights.refusal import Refusal

logger = logging.getLogger(__name__)

TRUST = "If you trust its authors, add --trust-remote-code."


def _correct_config(result: None, config: Any, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(config.__init__).bind(*args, **kwargs)
    given.apply_defaults()
    if given.arguments["enable_multimodal"] is None and _lacks_its_tower(config):
        logger.warning("sglang-xpu: the checkpoint has no weights for its vision tower, so only text is served.")
        config.__init__(**given.arguments | {"enable_multimodal": False})
    elif not given.arguments["trust_remote_code"]:
        _drop_remote_code(config)


def _lacks_its_tower(config: Any) -> bool:
    """Text-only fine-tunes often omit the tower. In transformers, a tower weight's name has one of these words."""
    known = hasattr(transformers, config.hf_config.architectures[0])
    if config.is_draft_model or not (known and config.is_multimodal and hasattr(config.hf_config, "vision_config")):
        return False
    names = inspect_safetensors_tensor_names(config.model_path, config.revision)
    return bool(names) and not any(word in name for name in names for word in ("vis", "image", "img", "audio"))


def _drop_remote_code(config: Any) -> None:
    """Removes `auto_map`, whose code SGLang imports when it falls back to transformers. Raises if it is needed."""
    from sglang.srt.models.registry import ModelRegistry

    configs = [config.hf_config, config.hf_text_config, *vars(config.hf_config).values()]
    configs = [sub for sub in configs if isinstance(sub, transformers.PreTrainedConfig)]
    if not any(getattr(sub, "auto_map", None) for sub in configs):
        return
    names = config.hf_config.architectures
    native = any(map(ModelRegistry.is_arch_supported, names))
    if native and config.model_impl != "transformers":
        return
    if not (native or any(hasattr(transformers, name) for name in names)):
        raise Refusal(f"only Python code that comes with the model defines {names[0]}. {TRUST}")
    for sub in configs:
        vars(sub).pop("auto_map", None)


def _refuse_processor(model_path: str, config: Any, trust_remote_code: bool, *args: Any, **kwargs: Any) -> None:
    if not trust_remote_code:
        raise Refusal(f"only Python code that comes with the model can define its processor. {TRUST}")


SEAMS = (
    Seam(
        "sglang.srt.configs.model_config.ModelConfig.__init__",
        None,
        "after",
        reason="SGLang runs a model's own code without --trust-remote-code, and uses a tower that has no weights.",
        until="SGLang honours that flag everywhere, and checks that each parameter is loaded.",
        hook=_correct_config,
    ),
    Seam(
        "sglang.srt.hf_transformers.processor._build_processor_manually",
        "model_path, config, trust_remote_code, revision, **kwargs",
        "before",
        reason="It imports the processor that auto_map names, without --trust-remote-code.",
        until="SGLang honours that flag everywhere.",
        hook=_refuse_processor,
    ),
)
