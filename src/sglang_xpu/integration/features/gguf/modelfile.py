"""Applies an Ollama model's Modelfile to chat requests, and says at launch which parts of it are not followed."""

import copy
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest
from sglang.srt.runtime_context import get_serving

from sglang_xpu import configuration
from sglang_xpu.integration.core.feature import Launch
from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.weights.gguf import naming
from sglang_xpu.weights.gguf.naming.modelfile import Modelfile

logger = logging.getLogger("sglang_xpu")

NO_TEMPLATE = (
    "This model's chat template is in Ollama's own format, which sglang-xpu cannot follow, and its GGUF file has "
    "none. To chat, launch with --chat-template and a .jinja file, such as the original model's chat_template.jinja."
)
OTHER_TEMPLATE = (
    "sglang-xpu cannot follow the TEMPLATE of Ollama's Modelfile, and uses the GGUF file's own chat template. If you "
    "changed that TEMPLATE, write it in Jinja and launch with --chat-template."
)


@functools.cache
def _modelfile(folder: str) -> Modelfile | None:
    path = Path(folder, naming.MODELFILE)
    return Modelfile(**configuration.parsed(path)) if path.is_file() else None


def resolve_arguments(launch: Launch) -> None:
    if not (modelfile := _modelfile(launch.model.model_path)):
        return
    if modelfile.unused_parameters:
        names = ", ".join(modelfile.unused_parameters)
        logger.warning("sglang-xpu does not apply these parameters of Ollama's Modelfile: %s.", names)
    if modelfile.has_template and not launch.args.chat_template:
        has_own = Path(launch.model.model_path, "chat_template.jinja").exists()
        logger.warning(OTHER_TEMPLATE if has_own else NO_TEMPLATE)


def _fill_in(request: Any, defaults: dict[str, Any]) -> None:
    """Sets each field that the request leaves out. As in Ollama, a request's stop strings replace the model's."""
    given = {name for name in request.model_fields_set if getattr(request, name) is not None}
    if "max_tokens" in given:
        given.add("max_completion_tokens")
    for name in defaults.keys() - given:
        setattr(request, name, copy.copy(defaults[name]))


def _process(process: Callable[..., Any], serving: Any, request: Any, *args: Any, **options: Any) -> Any:
    manager = serving.tokenizer_manager
    if not (modelfile := _modelfile(manager.model_config.model_path)):
        return process(serving, request, *args, **options)
    has_template = get_serving().chat_template or getattr(manager.tokenizer, "chat_template", None)
    if modelfile.has_template and not has_template and request.input_ids is None:
        raise ValueError(NO_TEMPLATE)
    if manager.model_config.sampling_defaults == "model":
        _fill_in(request, modelfile.request_defaults)
    own, earlier = request.messages, modelfile.messages
    has_system = bool(own) and own[0].role in ("system", "developer")
    if modelfile.system and not has_system:
        earlier = [{"role": "system", "content": modelfile.system}, *earlier]
    if earlier:
        # The request's system prompt stays first, because many templates allow one nowhere else.
        first = 1 if has_system else 0
        request.messages = [*own[:first], *ChatCompletionRequest(messages=earlier).messages, *own[first:]]
    try:
        return process(serving, request, *args, **options)
    finally:
        request.messages = own  # a route may render the same request again


SEAMS = (
    Seam(
        "sglang.srt.entrypoints.openai.serving_chat.OpenAIServingChat._process_messages",
        "self, request, is_multimodal, output_constrained",
        "around",
        reason="An Ollama model has a system prompt, stop strings and penalties, which SGLang has no defaults for.",
        until="A server can be given default messages, and a default for any field of a request.",
        hook=_process,
    ),
)
