"""Refuses a damaged tokenizer or processor file by name. SGLang and transformers skip some that they cannot parse."""

import codecs
from pathlib import Path

from sglang_xpu import configuration
from sglang_xpu.integration.core.feature import Launch
from sglang_xpu.weights.checkpoint import files
from sglang_xpu.weights.refusal import Refusal

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "chat_template.jinja",
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def resolve_arguments(launch: Launch) -> None:
    if launch.args.skip_tokenizer_init:
        return
    folder = Path(launch.args.tokenizer_path or launch.args.model_path)
    for name in TOKENIZER_FILES + (PROCESSOR_FILES if launch.model.is_multimodal else ()):
        if (path := folder / name).is_symlink() or path.exists():
            files.require_content(path)
            content = path.read_bytes()
            if content.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise Refusal(f"{path} starts with a byte-order mark. Save it as UTF-8 without one.")
            if path.suffix == ".json":
                configuration.parsed(path)  # raises if it is malformed
