"""Serves GGUF files. SGLang is given an ordinary folder in place of the file, and an ordinary stream of weights."""

from pathlib import Path

from sglang_xpu.integration.core.feature import Feature, Launch, Part


def wanted(launch: Launch) -> bool:
    from sglang_xpu.weights.gguf import folder, header

    path = launch.model.model_path
    return folder.stands_for_gguf(path) or header.is_gguf(Path(path))


FEATURE = Feature(
    "GGUF files",
    wanted,
    parts={
        "gpt_oss": Part(
            lambda launch: launch.name == "GptOssForCausalLM", if_missing="gpt-oss's attention weights take 16 bits"
        )
    },
)
