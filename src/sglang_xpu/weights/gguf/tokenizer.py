"""Writes the tokenizer and the chat template that a GGUF file's metadata holds, as transformers reads them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer, pre_tokenizers, processors
from transformers.integrations.gguf import gguf_tokenizer_mapping as builders

from sglang_xpu.errors import brief
from sglang_xpu.weights.gguf.metadata import Metadata
from sglang_xpu.weights.refusal import Refusal

SPECIAL_IDS = {"bos": "bos_token_id", "eos": "eos_token_id", "unk": "unknown_token_id", "pad": "padding_token_id"}
# These split off each digit, and then split as GPT-2 does. transformers does not know them.
DIGITS_FIRST = ("smollm", "refact", "starcoder")
# llama.cpp starts a text with BOS for these vocabularies, unless the file says otherwise.
ADDS_BOS = ("llama", "gemma4", "llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken")
# llama.cpp ends an answer at any of these, because a file records only one of the model's end tokens.
END_TOKENS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "</s>"}
END_TOKENS |= {"<|return|>", "<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"}


def _tokens(values: Mapping[str, Any]) -> list[str]:
    tokens = values.get("tokenizer.ggml.tokens")
    if not (isinstance(tokens, list) and tokens and isinstance(tokens[0], str)):
        raise Refusal("its metadata has no list of strings in tokenizer.ggml.tokens.")
    return tokens


def special_ids(values: Mapping[str, Any], keys: Mapping[str, str] = SPECIAL_IDS) -> dict[str, int]:
    """Returns the ids of those special tokens that the file names, under the names that `keys` gives them."""
    metadata, count = Metadata(values, "tokenizer.ggml"), len(_tokens(values))
    ids = {name: metadata.size(key, least=0) for name, key in keys.items() if key in metadata}
    for name, token in ids.items():
        if token >= count:
            raise metadata.wrong(keys[name], f"less than {count}, the number of tokens")
    return ids


def end_tokens(values: Mapping[str, Any]) -> list[int]:
    """Returns the ids that end an answer."""
    named = special_ids(values, {name: f"{name}_token_id" for name in ("eos", "eot", "eom")})
    kinds = Metadata(values, "tokenizer.ggml").sizes("token_type", len(_tokens(values)))
    found = {text: token for token, text in enumerate(_tokens(values)) if text in END_TOKENS}
    found = {text: token for text, token in found.items() if kinds[token] != TokenType.NORMAL}
    if "<|return|>" in found:  # in gpt-oss's format, <|end|> ends one message of an answer
        found.pop("<|end|>", None)
    return list(dict.fromkeys([*named.values(), *found.values()]))


def _build(values: Mapping[str, Any], kind: str, splitter: str) -> Tokenizer:
    if kind == "gpt2" and splitter not in ("gpt-2", *DIGITS_FIRST, *builders.GGUF_PRE_TOKENIZER_SPLITS):
        raise Refusal(f"its tokenizer.ggml.pre is {splitter!r:.40}, and we do not know how that splits a text.")
    names = builders.GGUF_TOKENIZER_MAPPING["tokenizer"]
    fields = {name: values[f"tokenizer.{key}"] for key, name in names.items() if f"tokenizer.{key}" in values}
    try:
        tokenizer, _ = builders.convert_gguf_tokenizer(values["general.architecture"], fields)
    except Exception as error:  # the tokenizers package raises plain Exceptions
        raise Refusal(f"the tokenizer in its metadata cannot be built: {brief(error)}") from None
    if splitter in DIGITS_FIRST:
        steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


def write(values: Mapping[str, Any], folder: Path) -> None:
    """Writes tokenizer.json, tokenizer_config.json and chat_template.jinja. `values` is the file's metadata."""
    metadata, tokens, ids = Metadata(values, "tokenizer"), _tokens(values), special_ids(values)
    kind, splitter = metadata.text("ggml.model"), metadata.text("ggml.pre", "default")
    tokenizer = _build(values, kind, splitter)
    if metadata.flag("ggml.add_bos_token", kind in ADDS_BOS or splitter in ADDS_BOS) and "bos" in ids:
        bos = {"id": "bos", "ids": [ids["bos"]], "tokens": [tokens[ids["bos"]]]}
        tokenizer.post_processor = processors.TemplateProcessing("bos $A", "bos $A bos $B", [bos])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    config |= {f"{name}_token": tokens[token] for name, token in ids.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
    if template := metadata.text("chat_template", ""):
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
