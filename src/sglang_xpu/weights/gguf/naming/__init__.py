"""Finds the GGUF files that a user means: on disk, in Ollama's store, or on the Hugging Face Hub, in that order."""

import os

from sglang_xpu.weights.gguf.naming import hub, local, ollama
from sglang_xpu.weights.gguf.naming.source import MODELFILE, Source
from sglang_xpu.weights.refusal import Refusal

__all__ = ["MODELFILE", "Source", "find"]


def find(model: str, revision: str | None = None, download_dir: str | None = None) -> Source | None:
    """Returns the files that `model` names, and downloads them if need be. Returns None if it is not a GGUF model."""
    path, (untagged, _, tag) = os.path.expanduser(model), model.rpartition(":")
    if os.path.exists(path):
        return local.find(path)
    if os.path.isdir(folder := os.path.expanduser(untagged)) and (source := local.find(folder, tag)):
        return source
    if hub.is_cached_ordinary_model(model, revision, download_dir):
        return None
    if source := ollama.find(model):
        return source
    is_file_name = model.lower().endswith(".gguf")
    # "models/x/y.gguf" has the form of a file on the Hub, but is a mistyped path if there is a folder "models".
    if not (is_file_name and os.path.isdir(model.partition("/")[0])) and (name := hub.parse(model)):
        return hub.find(name, revision, download_dir)
    if "://" in model:  # one of SGLang's remote stores
        return None
    if is_file_name:
        raise Refusal(f"there is no file {os.path.abspath(path)}.")
    if ":" in model:
        raise ollama.not_found(model)
    return None
