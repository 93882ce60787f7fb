"""Finds a model in Ollama's store, which it only reads.

A store has a manifest for each name, at HOST/NAMESPACE/MODEL/TAG. A manifest lists layers, each of which is a file in
blobs/ that is named by its digest: the GGUF file, the vision tower, and each part of the Modelfile.
"""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sglang_xpu import configuration
from sglang_xpu.errors import brief
from sglang_xpu.weights.gguf.naming import modelfile
from sglang_xpu.weights.gguf.naming.source import Source
from sglang_xpu.weights.refusal import Refusal

SERVICE_STORE = "/usr/share/ollama/.ollama/models"  # where Ollama's installer has its service keep the models
# The service's unit and its overrides may move that store with OLLAMA_MODELS.
SERVICE_UNITS = (
    "/etc/systemd/system/ollama.service.d/*.conf",
    "/etc/systemd/system/ollama.service",
    "/usr/lib/systemd/system/ollama.service",
)
MANIFEST_FOLDERS = ("manifests-v2", "manifests")  # Ollama looks in this order
DEFAULT_PREFIX = re.compile(r"^(registry\.ollama\.ai|ollama\.com)/(library/)?", re.I)
LAYER_PREFIX = "application/vnd.ollama.image."


def _service_stores() -> Iterator[str]:
    for unit in (path for pattern in SERVICE_UNITS for path in sorted(glob.glob(pattern), reverse=True)):
        text = Path(unit).read_text(errors="replace") if os.access(unit, os.R_OK) else ""
        for found in re.finditer(r"""^\s*Environment=.*?(?:"OLLAMA_MODELS=([^"]+)|OLLAMA_MODELS=(\S+))""", text, re.M):
            yield found[1] or found[2]
    yield SERVICE_STORE


def stores() -> list[Path]:
    """Returns the folders that may hold a store, in the order in which they are searched."""
    places = os.environ.get("OLLAMA_MODELS", ""), "~/.ollama/models", *_service_stores()
    unquoted = (place.strip().strip("\"'") for place in places)
    return list(dict.fromkeys(Path(os.path.expanduser(place)).absolute() for place in unquoted if place))


def _short_name(name: str) -> str:
    """Returns a name as `ollama list` shows it: with its tag, and without the default host and namespace."""
    name = DEFAULT_PREFIX.sub("", re.sub(r"^https?://", "", name)).removeprefix("library/")
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _manifests() -> Iterator[tuple[str, Path, Path]]:
    """Yields the name, the store and the manifest of every model."""
    for store in stores():
        for folder in MANIFEST_FOLDERS:
            for path in sorted(glob.glob("*/*/*/*", root_dir=store / folder)):
                if os.path.isfile(manifest := store / folder / path):  # Ollama too passes over a dangling link
                    yield _short_name(":".join(path.rsplit("/", 1))), store, manifest


def find(model: str) -> Source | None:
    """Returns the model of this name, in any case, or None if no store has it."""
    for name, store, manifest in _manifests():
        if name.lower() == _short_name(model).lower():
            try:
                return _read(name, store, manifest)
            except Refusal:
                raise
            except OSError as error:
                raise Refusal(f"{error.filename}, of Ollama's {name}, cannot be read: {error.strerror}.") from None
            except (ValueError, KeyError, TypeError) as error:
                raise Refusal(f"Ollama's {name}, which {manifest} describes, is damaged: {brief(error)}") from None
    return None


def not_found(model: str) -> Refusal:
    """Returns the refusal of a name that no store has. It lists those that they do have."""
    message = f"{model} is neither a path nor a model in Ollama's store. We looked in {', '.join(map(str, stores()))}."
    for store in stores():
        try:
            os.listdir(store)
        except PermissionError:
            message += f" This user may not read {store}, so join the group that owns it."
        except OSError:
            continue
    names = "".join(f"\n  {name}" for name in sorted({name for name, _, _ in _manifests()}))
    return Refusal(f"{message} Pull it with Ollama, or set OLLAMA_MODELS.{names and ' These models are there:'}{names}")


def _blob(store: Path, layer: dict[str, Any]) -> Path:
    if not (digest := re.fullmatch(r"sha256[:-]([0-9a-fA-F]{64})", layer["digest"])):
        raise ValueError(f"it has the digest {layer['digest']!r:.80}.")
    return store / "blobs" / f"sha256-{digest[1]}"


def _layers(store: Path, path: Path) -> list[dict[str, Any]]:
    """A manifest may instead list one manifest for each of Ollama's runners, of which only some have been pulled."""
    manifest = configuration.parsed(path)
    if "manifests" not in manifest:
        return manifest["layers"] or []
    # The files for the runner "llamacpp" come first, because they are laid out as llama.cpp's converter writes them.
    for child in sorted(manifest["manifests"], key=lambda child: child["runner"] != "llamacpp"):
        if child["format"] == "gguf" and _blob(store, child).exists():
            return configuration.parsed(_blob(store, child))["layers"]
    return []


def _read(name: str, store: Path, manifest: Path) -> Source:
    blobs = defaultdict[str, list[Path]](list)
    for layer in _layers(store, manifest):
        blobs[str(layer["mediaType"]).removeprefix(LAYER_PREFIX)].append(_blob(store, layer))
    if not blobs["model"]:
        raise Refusal(f"Ollama's {name} has no GGUF file. It is a cloud model, or is stored in another format.")
    if blobs["adapter"]:
        raise Refusal(
            f"Ollama's {name} has an ADAPTER, and adapters in GGUF files are not served. Serve the model that it was "
            "made from, and give the peft adapter with --lora-paths."
        )
    for path in *blobs["model"], *blobs["projector"]:
        if not path.exists():
            raise Refusal(f"{path} is missing from Ollama's store. Run `ollama pull {name}`.")
    sampling, rest = modelfile.read({kind: paths[-1] for kind, paths in blobs.items() if paths})
    return Source(tuple(blobs["model"]), next(iter(blobs["projector"]), None), sampling, rest._asdict())
