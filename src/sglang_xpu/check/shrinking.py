"""A configuration made small. Its keys keep their spelling, since SGLang may misread one spelling and not another."""

import copy
import math
import re
from collections.abc import Iterator
from typing import Any

from sglang_xpu.configuration import Fields

DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth")
HIDDEN = ("hidden_size", "n_embd", "d_model")
# These grow together, so one factor divides them all. Every head keeps its size, and every KV head its query heads.
HEADS = re.compile(r"(\w+_)?(num|n)_(\w+_)?heads?|kv_n_heads|mamba_d_ssm|n_groups")
WIDE = re.compile(r"\w*(intermediate|ffn_hidden|ffn_dim|ff_dim|n_inner)\w*")
INDICES = re.compile(r"\w*(_layers|_idxs|_indexes|_indices|_layer_ids)")
TOKENS = re.compile(r"\w*(token_id|token_index|pad_id)")
VOCABULARY, LEAST_HIDDEN = 512, 128
LONGEST = 256  # one key of a longer window weighs too little to be missed
MOST_POSITIONS = 1 << 20


def text_of(fields: Fields) -> Fields:
    return fields["text_config"] if isinstance(fields.get("text_config"), dict) else fields


def _parts(fields: Fields) -> Iterator[Fields]:
    """It and what is nested in it, but for towers."""
    yield fields
    for key, value in fields.items():
        if isinstance(value, dict) and not _is_tower(key):
            yield from _parts(value)


def _is_tower(key: str) -> bool:
    return key in ("vision_config", "audio_config")


def _whole_numbers(fields: Fields, name: re.Pattern[str]) -> Iterator[tuple[Fields, str]]:
    for part in _parts(fields):
        yield from ((part, key) for key, value in part.items() if name.fullmatch(key) and type(value) is int and value)


def keep_layers(fields: Fields, depth: int, kept: int) -> None:
    """Only the first layers stay, so that every rule that goes by a layer's number holds as it did."""
    for part in _parts(fields):
        for key, value in list(part.items()):
            if key in DEPTH and value == depth:
                part[key] = kept
            elif isinstance(value, list) and INDICES.fullmatch(key) and not _is_for_each_layer(value, depth):
                part[key] = [each for each in value if not isinstance(each, int) or each < kept]
            elif isinstance(value, list | str) and len(value) == depth and _lists_layers(key, value):
                part[key] = value[:kept]
            elif key == "per_layer_config" and isinstance(value, dict):
                part[key] = {name: each for name, each in value.items() if not name.isdigit() or int(name) < kept}


def _is_for_each_layer(values: list[Any], depth: int) -> bool:
    return len(values) == depth and values != list(range(depth))


def _lists_layers(key: str, value: list[Any] | str) -> bool:
    if isinstance(value, str):
        return key.endswith("_pattern")
    return not (key.endswith(("_factor", "_section", "_id", "_ids", "_multipliers")) or key == "architectures")


def _narrow(fields: Fields, tp_size: int) -> None:
    text = text_of(fields)
    places = [*_whole_numbers(text, HEADS), *_whole_numbers(text, re.compile("|".join(HIDDEN)))]
    if not (hidden := next((text[key] for key in HIDDEN if key in text), None)):
        return
    common = math.gcd(*(part[key] // math.gcd(part[key], tp_size) for part, key in places if part[key] > 1))
    fitting = [
        n for n in range(1, common + 1) if not common % n and not hidden // n % 32 and hidden // n >= LEAST_HIDDEN
    ]
    factor = max(fitting, default=1)
    # Where the heads already do not add up to the hidden size, no code can count on it.
    unbound = text.get("head_dim") and text["head_dim"] * text.get("num_attention_heads", 0) != hidden
    narrow = min(hidden // factor, 2 * LEAST_HIDDEN) if unbound and "mamba" not in str(text) else hidden // factor
    for part, key in places:
        part[key] = narrow if key in HIDDEN and part[key] == hidden else max(part[key] // factor, 1)
    for outer in fields, *(fields[key] for key in fields if _is_tower(key) and fields[key]):
        shared = "hidden_size" if outer is fields else "out_hidden|output_(dim|proj)"
        outer |= {key: narrow for key in outer if re.search(shared, key) and outer[key] == hidden}


def _thin(fields: Fields, tp_size: int) -> None:
    """The MLPs. An expert's is the narrowest, as there may be hundreds."""
    for part in _parts(fields):
        for key, value in part.items():
            most = tp_size * (32 if re.match("moe_inter|expert_", key) else 128)
            if WIDE.fullmatch(key) and type(value) is int:
                part[key] = min(value, most)
            elif WIDE.fullmatch(key) and isinstance(value, list):
                part[key] = [min(each, most) for each in value]


def _shrink_tower(tower: Fields) -> None:
    """Its first block is an ordinary one, and up to three more are those that it lists."""
    listed = {key: min(len(value), 3) for key, value in tower.items() if INDICES.fullmatch(key) and type(value) is list}
    tower |= {key: min(tower[key], 1 + max([1, *listed.values()])) for key in DEPTH if key in tower}
    tower |= {key: list(range(1, count + 1)) for key, count in listed.items()}


def _shrink_vocabulary(fields: Fields, size: int | None) -> None:
    """`size` is that of a tokenizer which stays. Without one, the special tokens get small numbers."""
    numbers: dict[int, int] = {}
    for part in _parts(fields):
        for key, value in part.items():
            if "vocab_size" in key and type(value) is int:
                part[key] = min(value, size or VOCABULARY)
            elif TOKENS.fullmatch(key) and size is None:
                first = value[0] if isinstance(value, list) and value else value
                part[key] = numbers.setdefault(first, len(numbers)) if type(first) is int and first > 31 else first


def _shorten(fields: Fields, lengths: dict[str, int]) -> None:
    for part in _parts(fields):
        part |= {key: LONGEST for key, length in lengths.items() if length > LONGEST and part.get(key)}
        if part.get("max_position_embeddings", 0) > MOST_POSITIONS:  # SGLang makes a row of rope for each
            part["max_position_embeddings"] = MOST_POSITIONS


def shrunk(fields: Fields, lengths: dict[str, int], tp_size: int, vocabulary: int | None) -> Fields:
    """With all of its layers still. `lengths` are the fields past whose value the model behaves differently."""
    dropped = "quantization_config", "auto_map"
    fields = copy.deepcopy({key: value for key, value in fields.items() if key not in dropped})
    text_of(fields).pop("quantization_config", None)
    if fields.get("model_type") == "nemotron_h":  # transformers applies this in a prefill only, so it is no reference
        fields["time_step_min"] = 1e-12
    _narrow(fields, tp_size)
    _thin(fields, tp_size)
    _shorten(fields, lengths)
    _shrink_vocabulary(fields, vocabulary)
    for key in filter(_is_tower, fields):
        _shrink_tower(fields[key] or {})
    return fields
