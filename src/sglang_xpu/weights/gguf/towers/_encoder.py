"""Describes the parts that every vision tower has."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from sglang_xpu.configuration import Fields
from sglang_xpu.weights.gguf.catalogue import Catalogue, Piece
from sglang_xpu.weights.gguf.header import Entry
from sglang_xpu.weights.gguf.metadata import Metadata
from sglang_xpu.weights.refusal import Refusal

CHANNELS = 3


class Encoder:
    """A tower that is being described. Its methods take a module's name in the file, and then in transformers."""

    def __init__(self, metadata: Metadata, entries: Mapping[str, Entry], tokens: list[str]) -> None:
        self.metadata, self.catalogue, self.tokens = metadata, Catalogue(entries), tokens
        self.hidden, self.width = metadata.size("embedding_length"), metadata.size("feed_forward_length")
        self.depth, self.heads = metadata.size("block_count"), metadata.size("attention.head_count")
        self.image_size, self.patch_size = metadata.size("image_size"), metadata.size("patch_size")
        if self.hidden % self.heads:
            raise metadata.wrong("attention.head_count", f"a divisor of {self.hidden}")
        self.side = self.image_size // self.patch_size  # the positions along one side of an image

    def module(self, stored: str, name: str, *shape: int) -> None:
        """Adds a linear layer, a convolution or a layer norm. Each has a weight of this shape, and a bias."""
        self.catalogue.add(f"{stored}.weight", Piece(f"{name}.weight", shape))
        self.catalogue.add(f"{stored}.bias", Piece(f"{name}.bias", shape[:1]))

    def token(self, text: str) -> int:
        if text not in self.tokens:
            raise Refusal(f"the tower needs the token {text}, which the model's vocabulary lacks.")
        return self.tokens.index(text)

    def normalisation(self) -> Fields:
        """Returns the image processor's mean and standard deviation."""
        return {key: self.metadata.numbers(key, CHANNELS) for key in ("image_mean", "image_std")}


class Tower(NamedTuple):
    kind: str  # the file's projector type
    model_types: tuple[str, ...]  # of the language models that it fits
    # Takes the language model's fields. Returns those of the whole config.json, and the processor's files by name.
    describe: Callable[[Encoder, Fields], tuple[Fields, dict[str, Fields]]]
    rename: Callable[[str], str]  # gives a weight of the language model its name in the whole model
