"""Finds the GGUF files that a user means."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from sglang_xpu.weights.gguf import header


class Source(NamedTuple):
    files: tuple[Path, ...]  # the absolute paths of all the parts, in order
    mmproj: Path | None = None
    sampling: Mapping[str, Any] = MappingProxyType({})  # fields of generation_config.json, which override the file's
    system: str = ""
    template: str = ""  # in Jinja. It overrides the file's.


def find(model: str, revision: str | None = None) -> Source | None:
    """Returns the files that `model` names, or None if it is not a GGUF model."""
    path = Path(model).expanduser()
    return Source((path.absolute(),)) if path.suffix.lower() == ".gguf" or header.is_gguf(path) else None
