"""Fetches a model's configuration and tokenizer files, from a folder or the Hub."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sglang_xpu import configuration
from sglang_xpu.configuration import Fields
from sglang_xpu.weights.refusal import Refusal

LARGEST_FILE = 16 << 20
# The largest value that `check` accepts in each of these config fields. It is far above any published model's.
LIMITS = {
    r"(num|n)_(\w+_)?layers?|depth": 1024,
    r"(num|n)_(\w+_)?heads?": 4096,
    r"\w*(num|n)_(\w+_)?experts": 16384,
    r"hidden_size|n_embd|d_model|\w*head_dim|\w+_rank": 1 << 18,
    r"\w*vocab_size|\w*intermediate_size": 1 << 24,
    r"max_position_embeddings": 1 << 28,
}
# The files that a tokenizer, a processor and sentence-transformers read.
COMPANIONS = ["*token*", "*processor*.json", "chat_template.*", "vocab.*", "merges.txt", "modules.json", "*Pooling/*"]


class Unreadable(ValueError):
    pass


def gguf_folder(model: str, revision: str | None) -> Path | None:
    """Returns the folder that stands for a GGUF model, or None for any other model."""
    from sglang_xpu.weights.gguf import folder  # it is slow to import

    try:
        return folder.for_model(model, revision)
    except Refusal as error:
        raise Unreadable(str(error)) from None


def _fetch(model: str, revision: str | None) -> Path:
    path = Path(model).expanduser()
    # A folder of GGUF files may also have the original model's config.json, which the server does not read.
    if not (path / "config.json").is_file() or any(path.glob("**/*.gguf")):
        path = gguf_folder(model, revision) or path
    if path.is_dir():
        if (path / "config.json").is_file():
            return path / "config.json"
        hint = " It holds an adapter: name its base model, and pass this to --lora-paths."
        is_adapter = (path / "adapter_config.json").exists()
        raise Unreadable(f"{model} has no config.json.{hint if is_adapter else ''}")
    if path.exists():
        raise Unreadable(f"{model} is a file, but not a GGUF file. Name the folder that holds the model.")
    if not configuration.is_hub_name(model):
        raise Unreadable(f"There is no folder {model!r}.")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json", revision=revision))
    except Exception as error:
        cause = " ".join(str(error).split())
        raise Unreadable(f"There is no folder {model!r}, and the Hub gave no config.json for it: {cause}") from None


def _numbers(fields: Fields) -> Iterator[tuple[str, Any]]:
    """Yields every numeric field, including those of nested configurations."""
    for key, value in fields.items():
        if isinstance(value, dict) and key.endswith("_config") and key != "quantization_config":
            yield from _numbers(value)
        elif isinstance(value, int | float):
            yield key, value


def _require_sane(fields: Fields) -> None:
    for key, value in _numbers(fields):
        if most := next((most for name, most in LIMITS.items() if re.fullmatch(name, key) and value > most), None):
            raise Unreadable(f"The configuration has {key} = {value}, and the most that is checked is {most:,}.")


def config(model: str, revision: str | None = None, overrides: str = "{}") -> Fields:
    """Returns the fields of config.json, with the changes of --json-model-override-args."""
    try:
        changes = dict(json.loads(overrides))
    except (ValueError, TypeError) as error:
        raise Unreadable(f"--json-model-override-args is not a JSON object: {error}") from None
    path = _fetch(model, revision)
    if path.stat().st_size > LARGEST_FILE:
        raise Unreadable(f"{path} is larger than {LARGEST_FILE >> 20} MiB, which no configuration is.")
    try:
        fields = json.loads(path.read_text(encoding="utf-8"))  # transformers, and so the server, reads only UTF-8
    except (OSError, ValueError, RecursionError) as error:
        raise Unreadable(f"{path} cannot be read as JSON in UTF-8: {error}") from None
    if not isinstance(fields, dict):
        raise Unreadable(f"{path} is not a JSON object.")
    fields = configuration.overridden(fields, changes)
    _require_sane(fields)
    names = fields.get("architectures")
    if not (isinstance(names, list) and names and isinstance(names[0], str)):
        raise Unreadable(f'{path} has no list of "architectures", by which SGLang chooses the model\'s code.')
    return fields


def copy_companions(model: str, revision: str | None, target: Path) -> None:
    """Copies the files of the model's tokenizer, processor and pooling to `target`."""
    source = Path(model).expanduser()
    if not source.is_dir():
        from huggingface_hub import snapshot_download

        weights = ["*.safetensors", "*.bin", "*.pt", "*.onnx", "*.py"]
        source = Path(snapshot_download(model, revision=revision, allow_patterns=COMPANIONS, ignore_patterns=weights))
    for path in {path for pattern in COMPANIONS for path in source.glob(pattern) if path.is_file()}:
        if path.suffix in (".json", ".txt", ".model", ".jinja"):
            (copy := target / path.relative_to(source)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
