"""Writes an ordinary model folder for a GGUF file, so that SGLang, transformers and our features need not know GGUF.

The folder has the configuration and the tokenizer. In place of weights files, it has a list of the GGUF files.
"""

import hashlib
import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from sglang_xpu import __version__, configuration, settings
from sglang_xpu.configuration import Fields
from sglang_xpu.weights.gguf import architectures, header, naming, tensors, tokenizer, towers
from sglang_xpu.weights.gguf.architectures import Description
from sglang_xpu.weights.gguf.metadata import Metadata
from sglang_xpu.weights.matrix import Matrix
from sglang_xpu.weights.refusal import Refusal

FILE_LIST = "gguf_files.json"
# Maps a key under general.sampling to its field in generation_config.json.
SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}


def for_model(model: str, revision: str | None = None, download_dir: str | None = None) -> Path | None:
    """Returns the folder that stands for a GGUF model, however the user names it, or None for any other model."""
    if stands_for_gguf(model):
        return Path(model)
    if not (source := naming.find(model, revision, download_dir)):
        return None
    found = header.read(source.files)
    description = _describe(found, source.mmproj)
    # The name follows from the content, so a file that has changed gets a new folder.
    content = repr((__version__, source, found.metadata, description.config, description.files)).encode()
    stem = re.sub(r"[^\w-]+", "-", source.files[0].stem)[:80]
    folder = settings.cache_dir() / "models" / f"{stem}-{hashlib.sha256(content).hexdigest()[:12]}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            _write(source, found.metadata, description, draft)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():  # otherwise another process has just written the same folder
                    raise
    return folder


def stands_for_gguf(folder: str | Path) -> bool:
    """Returns whether `for_model` wrote this folder."""
    return Path(folder, FILE_LIST).is_file()


def weights(folder: str | Path) -> Iterator[tuple[str, Tensor | Matrix]]:
    """Returns the stream of weights of the model that this folder stands for."""
    files = configuration.parsed(Path(folder, FILE_LIST))
    found = header.read([Path(path) for path in files["model"]])
    return tensors.stream(_describe(found, files["mmproj"] and Path(files["mmproj"])).pieces)


def _describe(found: header.Header, mmproj: Path | None) -> Description:
    language = architectures.describe(found)
    (tokens, _), rows = tokenizer.unpadded(found.metadata), language.config["vocab_size"]
    if len(tokens) > rows:
        raise Refusal(f"it has {len(tokens):,} tokens, but token_embd.weight has {rows:,} rows.")
    return (mmproj and towers.joined(language, tokens, mmproj)) or language


def _write(source: naming.Source, values: Mapping[str, Any], description: Description, folder: Path) -> None:
    ids, ends = tokenizer.special_ids(values), tokenizer.end_tokens(values)
    tokenizer.write(values, folder)
    # All three are given, because transformers' defaults for them may lie outside the vocabulary.
    special = {"bos_token_id": ids.get("bos"), "eos_token_id": ends or None, "pad_token_id": None}
    files: dict[str, Fields] = {
        "config.json": description.config | special,
        "generation_config.json": special | _sampling(values) | dict(source.sampling),
        FILE_LIST: {"model": list(map(str, source.files)), "mmproj": str(source.mmproj) if description.files else None},
    }
    files |= {naming.MODELFILE: dict(source.modelfile)} if source.modelfile else {}
    for name, fields in (*files.items(), *description.files.items()):
        path = folder / name
        path.write_text(json.dumps((configuration.parsed(path) if path.exists() else {}) | fields, indent=2))


def _sampling(values: Mapping[str, Any]) -> Fields:
    metadata = Metadata(values, "general.sampling")
    fields: Fields = {field: metadata.number(key) for key, field in SAMPLING.items() if key in metadata}
    if (top_k := metadata.size("top_k", 0, least=-1)) > 0:  # llama.cpp turns it off with 0 or -1
        fields["top_k"] = top_k
    return fields | ({"do_sample": True} if fields else {})
