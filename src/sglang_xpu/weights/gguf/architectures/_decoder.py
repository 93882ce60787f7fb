"""Describes the parts that nearly every architecture has: the vocabulary, norms, attention, an MLP and experts."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from sglang_xpu.configuration import Fields
from sglang_xpu.weights.gguf import rope
from sglang_xpu.weights.gguf.catalogue import Catalogue, Piece
from sglang_xpu.weights.gguf.metadata import Metadata

MOST_LAYERS = 1024
Undo = Callable[[Tensor], Tensor] | None


def minus_one(values: Tensor) -> Tensor:
    """Gemma 3 and Qwen3.5 multiply by 1 + weight in their norms, and the converter stores that sum."""
    return values - 1


def pairs_to_halves(values: Tensor, heads: int) -> Tensor:
    """llama.cpp rotates adjacent columns of a Llama's head, and transformers rotates column i with i + size / 2."""
    return values.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)


class Heads(NamedTuple):
    queries: int
    keys: int  # the number of key heads, and of value heads
    size: int

    def fields(self) -> Fields:
        return {"num_attention_heads": self.queries, "num_key_value_heads": self.keys, "head_dim": self.size}


class Decoder:
    """A model that is being described."""

    def __init__(self, metadata: Metadata, catalogue: Catalogue) -> None:
        self.metadata, self.catalogue = metadata, catalogue
        self.hidden, self.depth = metadata.size("embedding_length"), metadata.size("block_count")
        if self.depth > MOST_LAYERS:
            raise metadata.wrong("block_count", f"at most {MOST_LAYERS}")
        metadata.expect("attention.causal", True)

    def layers(self) -> Iterator["Layer"]:
        return (Layer(self, f"blk.{index}", f"model.layers.{index}") for index in range(self.depth))

    def heads(self) -> Heads:
        queries = self.metadata.size("attention.head_count")
        keys = self.metadata.size("attention.head_count_kv", queries)
        size = self.metadata.size("attention.key_length", self.hidden // queries)
        self.metadata.expect("attention.value_length", size)
        if queries % keys:
            raise self.metadata.wrong("attention.head_count", f"a multiple of the {keys} key heads")
        if size % 2 or not size:
            raise self.metadata.wrong("attention.head_count", "such that a head has an even number of columns")
        return Heads(queries, keys, size)

    def rope(self, heads: Heads, partial: bool = False) -> Fields:
        """Returns `rope_parameters`. `partial` is whether this architecture may rotate only part of a head."""
        rotated = self.metadata.size("rope.dimension_count", heads.size)
        if rotated != heads.size and not (partial and rotated < heads.size and rotated % 2 == 0):
            raise self.metadata.wrong("rope.dimension_count", f"{'even and at most ' if partial else ''}{heads.size}")
        fields = rope.parameters(self.metadata, self.catalogue, rotated)
        return fields | ({"partial_rotary_factor": rotated / heads.size} if partial else {})

    def expert_counts(self) -> tuple[int, int]:
        """Returns the number of experts, and how many of them a token takes."""
        count, used = self.metadata.size("expert_count"), self.metadata.size("expert_used_count")
        if used > count:
            raise self.metadata.wrong("expert_used_count", f"at most {count}")
        return count, used

    def ends(self, architecture: str, model_type: str, undo_norm: Undo = None) -> Fields:
        """Adds the embedding, the final norm and the head. Returns the fields that every config.json has."""
        shape = self.catalogue.entry("token_embd.weight").shape[0], self.hidden
        self.catalogue.add("token_embd.weight", Piece("model.embed_tokens.weight", shape))
        self.catalogue.add("output_norm.weight", Piece("model.norm.weight", (self.hidden,), undo=undo_norm))
        if "output.weight" in self.catalogue:
            self.catalogue.add("output.weight", Piece("lm_head.weight", shape))
        return {
            "architectures": [architecture],
            "model_type": model_type,
            "vocab_size": shape[0],
            "hidden_size": self.hidden,
            "num_hidden_layers": self.depth,
            "max_position_embeddings": self.metadata.size("context_length"),
            "rms_norm_eps": self.metadata.positive("attention.layer_norm_rms_epsilon"),
            "tie_word_embeddings": "output.weight" not in self.catalogue,
        }

    def layer_types(self, period: int) -> list[str]:
        """Returns which layers have a sliding window. Unless the file says otherwise, every `period`-th has none."""
        key = "attention.sliding_window_pattern"
        if isinstance(self.metadata.values.get(f"{self.metadata.prefix}.{key}"), list):
            sliding = self.metadata.sizes(key, self.depth)
        else:
            period = self.metadata.size(key, period)
            sliding = [(index + 1) % period for index in range(self.depth)]
        return ["sliding_attention" if each else "full_attention" for each in sliding]


class Layer(NamedTuple):
    """One layer. Its methods take names within the layer: first the file's, and then transformers'."""

    model: Decoder
    stored: str  # the layer's name in the file
    name: str  # its name in transformers

    def has(self, stored: str) -> bool:
        return f"{self.stored}.{stored}" in self.model.catalogue

    def piece(self, name: str, *shape: int) -> Piece:
        return Piece(f"{self.name}.{name}", shape)

    def add(self, stored: str, piece: Piece, experts: int = 0) -> None:
        self.model.catalogue.add(f"{self.stored}.{stored}", piece, experts=experts)

    def add_group(self, merged: str, pieces: dict[str, Piece], suffix: str = "weight", experts: int = 0) -> None:
        named = {f"{self.stored}.{stored}.{suffix}": piece for stored, piece in pieces.items()}
        self.model.catalogue.add_group(f"{self.stored}.{merged}.{suffix}", named, experts)

    def linear(self, stored: str, name: str, outputs: int, inputs: int, bias: bool = False) -> None:
        self.add(f"{stored}.weight", self.piece(f"{name}.weight", outputs, inputs))
        if bias:
            self.add(f"{stored}.bias", self.piece(f"{name}.bias", outputs))

    def norms(self, size: int = 0, undo: Undo = None, **names: str) -> None:
        """Adds a norm for each keyword, which is its name in the file. Its size is the hidden size unless given."""
        for stored, name in names.items():
            self.add(f"{stored}.weight", self.piece(f"{name}.weight", size or self.model.hidden)._replace(undo=undo))

    def head_norms(self, heads: Heads, undo: Undo = None) -> None:
        self.norms(heads.size, undo, attn_q_norm="self_attn.q_norm", attn_k_norm="self_attn.k_norm")

    def attention(
        self, heads: Heads, paired: bool = False, gated: bool = False, qkv_bias: bool = False, output_bias: bool = False
    ) -> None:
        """`paired` is whether the converter reordered q and k. `gated` is whether q's rows include an output gate."""
        hidden, counts = self.model.hidden, {"q": heads.queries * (2 if gated else 1), "k": heads.keys, "v": heads.keys}
        for suffix, columns in {"weight": (hidden,), **({"bias": ()} if qkv_bias else {})}.items():
            pieces = {}
            for part, count in counts.items():
                piece = self.piece(f"self_attn.{part}_proj.{suffix}", count * heads.size, *columns)
                rows = functools.partial(pairs_to_halves, heads=count) if paired and part != "v" else None
                pieces[f"attn_{part}"] = piece._replace(rows=rows)
            self.add_group("attn_qkv", pieces, suffix)
        self.linear("attn_output", "self_attn.o_proj", hidden, heads.queries * heads.size, output_bias)

    def mlp(self, width: int, name: str = "mlp", stored_suffix: str = "", bias: bool = False) -> None:
        hidden = self.model.hidden
        self.linear(f"ffn_gate{stored_suffix}", f"{name}.gate_proj", width, hidden, bias)
        self.linear(f"ffn_up{stored_suffix}", f"{name}.up_proj", width, hidden, bias)
        self.linear(f"ffn_down{stored_suffix}", f"{name}.down_proj", hidden, width, bias)

    def experts(self, count: int, width: int, name: str = "mlp.experts", bias: bool = False) -> None:
        """Adds the stacked experts, which reach the model one at a time."""
        hidden, expert = self.model.hidden, self._replace(name=f"{self.name}.{name}.{{}}")
        gate, up = (expert.piece(f"{part}_proj.weight", width, hidden) for part in ("gate", "up"))
        self.add_group("ffn_gate_up_exps", {"ffn_gate_exps": gate, "ffn_up_exps": up}, experts=count)
        self.add("ffn_down_exps.weight", expert.piece("down_proj.weight", hidden, width), count)
        if bias:
            for part, outputs in ("gate", width), ("up", width), ("down", hidden):
                self.add(f"ffn_{part}_exps.bias", expert.piece(f"{part}_proj.bias", outputs), count)
