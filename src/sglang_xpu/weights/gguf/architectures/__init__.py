"""Works out the model that a GGUF header describes, or refuses the header by name.

Each public module here serves a family. Its `ARCHITECTURES` maps a `general.architecture` to a function that adds
every weight to the catalogue, and returns the fields of config.json. A tensor or a key that the function leaves unread
may change what the model computes, so it is refused.
"""

import collections
import importlib
import logging
import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from sglang_xpu import discovery, settings
from sglang_xpu.configuration import Fields
from sglang_xpu.weights.gguf import tensors
from sglang_xpu.weights.gguf.architectures._decoder import Decoder
from sglang_xpu.weights.gguf.catalogue import Catalogue, Piece, Place
from sglang_xpu.weights.gguf.header import Header
from sglang_xpu.weights.gguf.metadata import Metadata
from sglang_xpu.weights.readers import gguf as reader
from sglang_xpu.weights.refusal import Refusal, summarise_names

logger = logging.getLogger(__name__)

ARCHITECTURES: dict[str, Callable[[Decoder], Fields]] = {
    name: function
    for module in discovery.submodules(__name__)
    for name, function in importlib.import_module(module).ARCHITECTURES.items()
}
# These keys repeat what other keys or the tensors' shapes say, or do not change what the model computes.
HARMLESS_KEYS = {"vocab_size", "feed_forward_length", "rope.scaling.finetuned", "rope.scaling.original_context_length"}
# The keys under this prefix describe a rotation of each layer's inputs.
ROTATION_PREFIX = "prism."


class Description(NamedTuple):
    config: Fields
    pieces: list[tuple[Piece, Place]]
    files: Mapping[str, Fields] = MappingProxyType({})  # the fields that a vision tower adds to other JSON files


def describe(header: Header) -> Description:
    general = Metadata(header.metadata, "general")
    if (kind := general.text("type", "model")) != "model":
        advice = " Adapters are served from peft's files." if kind == "adapter" else ""
        raise Refusal(f"its general.type is {kind!r:.40}, so it is not a language model.{advice}")
    if (name := general.text("architecture")) not in ARCHITECTURES:
        raise Refusal(f"it has the architecture {name!r:.40}. These are served: {', '.join(sorted(ARCHITECTURES))}.")
    metadata, catalogue = Metadata(header.metadata, name), Catalogue(header.tensors)
    config = ARCHITECTURES[name](Decoder(metadata, catalogue))
    if unclaimed := catalogue.unclaimed():
        raise Refusal(f"the architecture {name} has no place for {summarise_names(unclaimed)}.")
    _require_known_keys(metadata)
    for piece, place in catalogue.pieces:
        tensors.require_readable(piece, place)
    _require_alike_experts(catalogue)
    return Description(config | _storage_fields(catalogue), catalogue.pieces)


def _require_known_keys(metadata: Metadata) -> None:
    unknown = [f"{metadata.prefix}.{key}" for key in metadata.unread() if key not in HARMLESS_KEYS]
    unknown += [key for key in metadata.values if key.startswith(ROTATION_PREFIX)]
    if not unknown:
        return
    text = f"its metadata has {summarise_names(unknown)}, which we do not follow, so its answers could be wrong."
    if not settings.insists():
        raise Refusal(f"{text} If you know that they would not be, SGLANG_XPU_INSIST=1 serves it regardless.")
    logger.warning("sglang-xpu: %s It is served because SGLANG_XPU_INSIST is set.", text)


def _require_alike_experts(catalogue: Catalogue) -> None:
    """The experts' gate and up share one weight on the device, and converting either type would round its values."""
    for name, gate in catalogue.entries.items():
        if re.fullmatch(r"blk\.\d+\.ffn_gate_exps\.weight", name):
            up_name = name.replace("ffn_gate", "ffn_up")
            types = gate.type, catalogue.entry(up_name).type
            if types[0] != types[1] and not all(kind in tensors.FLOATS for kind in types):
                raise Refusal(f"{name} is {types[0]} and {up_name} is {types[1]}, but they must have one type.")


def _storage_fields(catalogue: Catalogue) -> Fields:
    """Returns the dtype, and the quantization_config if any weight is quantised.

    A quantised file does not record the dtype that its model was trained in, which is nearly always bfloat16.
    """
    quantised = {
        name.format(0).removesuffix(".weight"): (place.entry.type, tensors.run_of(piece))
        for piece, place in catalogue.pieces
        for name in (piece.name, piece.copied_to)
        if name and place.entry.type not in tensors.FLOATS
    }
    if quantised:
        return {"dtype": "bfloat16", "quantization_config": reader.config(quantised)}
    sizes = collections.Counter[str]()
    for entry in catalogue.entries.values():
        sizes[entry.type] += entry.nbytes
    return {"dtype": str(tensors.FLOATS[sizes.most_common(1)[0][0]]).removeprefix("torch.")}
