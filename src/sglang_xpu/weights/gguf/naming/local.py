"""Finds a GGUF model from the path of a file or a folder."""

import glob
import os
from pathlib import Path

from sglang_xpu.weights.gguf import header
from sglang_xpu.weights.gguf.naming import listing
from sglang_xpu.weights.gguf.naming.source import Source
from sglang_xpu.weights.refusal import Refusal


def find(path: str, tag: str = "") -> Source | None:
    """Returns the model at a path that exists, or None if it is of another format. `tag` selects within a folder."""
    place = Path(path).absolute()  # links are not resolved, because in the Hub's cache only they have the names
    try:
        return _in_folder(place, tag) if place.is_dir() else _from_file(place)
    except OSError as error:
        raise Refusal(f"{error.filename} cannot be read: {error.strerror}.") from None


def _names(folder: Path, pattern: str) -> set[str]:
    """Returns the files that match, except hidden ones, such as the "._model.gguf" that macOS leaves on a drive."""
    return {name for name in glob.glob(pattern, root_dir=folder) if os.path.isfile(folder / name)}


def _gguf_names(folder: Path, pattern: str) -> set[str]:
    return {name for name in _names(folder, pattern) if name.lower().endswith(".gguf")}


def _in_folder(folder: Path, tag: str) -> Source | None:
    files = _names(folder, "*")
    is_other_format = not files.isdisjoint(("model_index.json", "adapter_config.json")) or any(
        name.endswith(listing.OTHER_WEIGHTS) and not header.is_gguf(folder / name) for name in files
    )
    if is_other_format and not tag:
        return None
    names = _gguf_names(folder, "*") | _gguf_names(folder, "*/*")
    if not listing.models(names):
        names |= {name for name in files if header.is_gguf(folder / name)}
    return _source(folder, listing.choose(names, tag, str(folder)), names) if names else None


def _from_file(path: Path) -> Source | None:
    if path.suffix.lower() != ".gguf" and not header.is_gguf(path):
        return None
    folder, model = path.parent, path.name
    names = _gguf_names(folder, "*") | _names(folder, f"*-of-*{glob.escape(path.suffix)}") | {model}
    if listing.is_type(folder.name):  # a repository gives each large type a folder, and keeps the mmproj above them
        names = {f"{folder.name}/{name}" for name in names} | _gguf_names(folder.parent, "*")
        folder, model = folder.parent, f"{folder.name}/{model}"
    return _source(folder, model, names)


def _source(folder: Path, model: str, names: set[str]) -> Source:
    files = tuple(folder / name for name in listing.parts(model, names, str(folder)))
    mmproj = listing.mmproj(model, names)
    return Source(files, folder / mmproj if mmproj else None)
