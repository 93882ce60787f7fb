"""Joins the vision tower of an `mmproj` file to its language model.

Each public module here serves one `clip.projector_type`. Its `TOWER` names the language models that it fits, and the
function that adds the tower's weights to the catalogue.
"""

import importlib
import logging
from pathlib import Path

from sglang_xpu import discovery
from sglang_xpu.weights.gguf import header, tensors
from sglang_xpu.weights.gguf.architectures import Description
from sglang_xpu.weights.gguf.metadata import Metadata
from sglang_xpu.weights.gguf.towers._encoder import Encoder, Tower
from sglang_xpu.weights.refusal import Refusal, summarise_names

logger = logging.getLogger(__name__)

TOWERS: list[Tower] = [importlib.import_module(module).TOWER for module in discovery.submodules(__name__)]


def joined(language: Description, tokens: list[str], path: Path) -> Description | None:
    """Returns the whole model, or None with a warning if the file at `path` has no tower that we serve for it."""
    found, text = header.read([path]), language.config
    kind = found.metadata.get("clip.projector_type") or found.metadata.get("clip.vision.projector_type")
    tower = next((each for each in TOWERS if each.kind == kind and text["model_type"] in each.model_types), None)
    if not tower or found.metadata.get("clip.vision.projection_dim") != text["hidden_size"]:
        logger.warning("sglang-xpu: %s has no vision tower that we serve for this model, so only text is served.", path)
        return None
    try:
        encoder = Encoder(Metadata(found.metadata, "clip.vision"), found.tensors, tokens)
        config, files = tower.describe(encoder, text)
        if unclaimed := encoder.catalogue.unclaimed():
            raise Refusal(f"the tower has no place for {summarise_names(unclaimed)}.")
        for piece, place in encoder.catalogue.pieces:
            tensors.require_readable(piece, place)
    except Refusal as refusal:
        raise Refusal(f"in {path}, {refusal.args[0]} Move that file away to serve only text.") from None
    text_config = {key: value for key, value in text.items() if key not in ("architectures", "quantization_config")}
    shared = {key: text[key] for key in ("dtype", "tie_word_embeddings", "quantization_config") if key in text}
    pieces = [(piece._replace(name=tower.rename(piece.name)), place) for piece, place in language.pieces]
    # SGLang builds most of a tower without quantisation, and the published towers are small.
    pieces += [(piece._replace(decoded=True), place) for piece, place in encoder.catalogue.pieces]
    return Description(config | shared | {"text_config": text_config}, pieces, files)
