"""transformers' reading of a served model's configuration, for the fixes that hold SGLang to it."""

import functools
import json
import logging
from typing import Any

from sglang_xpu import configuration
from sglang_xpu.providers.selfcheck.trial import brief

logger = logging.getLogger("sglang_xpu")


def text_config(served: Any, path: str, revision: str | None, overrides: dict[str, Any] | None) -> Any:
    """Of the language model. None where transformers is not the authority, as for a model with code of its own."""
    if type(served).__module__.startswith("transformers_modules"):
        return None
    return _read(str(path), revision, json.dumps(overrides or {}))


def of(model_config: Any) -> Any:
    """The same, for SGLang's ModelConfig."""
    found = model_config.hf_config, model_config.model_path, model_config.revision, model_config.model_override_args
    return text_config(*found)


@functools.cache
def _read(path: str, revision: str | None, overrides: str) -> Any:
    from transformers import PreTrainedConfig

    try:
        fields, _ = PreTrainedConfig.get_config_dict(path, revision=revision)
        config = configuration.read(configuration.overridden(fields, json.loads(overrides)))
        return config and config.get_text_config(decoder=True)
    except Exception as error:
        logger.warning(
            "sglang-xpu: transformers cannot read this model's configuration (%s), so SGLang's reading goes unchecked.",
            brief(error),
        )
        return None
