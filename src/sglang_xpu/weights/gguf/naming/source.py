"""The record of what a model's name stands for."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

MODELFILE = "modelfile.json"  # holds `Source.modelfile` in the folder that stands for the model


class Source(NamedTuple):
    files: tuple[Path, ...]  # the absolute paths of all the parts, in order
    mmproj: Path | None = None
    sampling: Mapping[str, Any] = MappingProxyType({})  # fields of generation_config.json, which override the file's
    modelfile: Mapping[str, Any] = MappingProxyType({})  # the fields of `modelfile.Modelfile`, for a model of Ollama's
