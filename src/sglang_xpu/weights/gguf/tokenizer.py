"""Writes the tokenizer and the chat template that a GGUF file's metadata holds, as transformers reads them.

A file leaves much about its special tokens unsaid. The rules here are those with which llama.cpp fills the gaps.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, processors

from sglang_xpu.weights.gguf import vocabulary
from sglang_xpu.weights.gguf.metadata import Metadata
from sglang_xpu.weights.refusal import Refusal

SPECIAL_IDS = {"bos": "bos_token_id", "eos": "eos_token_id", "unk": "unknown_token_id", "pad": "padding_token_id"}
END_IDS = {name: f"{name}_token_id" for name in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")}
SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}  # unless the file names others
# An answer ends at any of these, because a file records only one of the model's end tokens.
END_TOKENS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<EOT>"}
END_TOKENS |= {"<|return|>", "<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"}
END_TOKENS |= {"<｜end▁of▁sentence｜>"}  # noqa: RUF001
END_TOKENS |= {"<|fim_pad|>", "<fim_pad>", "<PAD>", "<|repo_name|>", "<reponame>", "<|file_sep|>"}
# These give gpt-oss's answers their structure, so they are never left out of the text.
HARMONY_MARKERS = {"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"}
TEMPLATE_FILES = {
    "chat_template": "chat_template.jinja",
    "chat_template.tool_use": "additional_chat_templates/tool_use.jinja",
}


def _tokens(values: Mapping[str, Any]) -> list[str]:
    tokens = values.get("tokenizer.ggml.tokens")
    if not (isinstance(tokens, list) and tokens and isinstance(tokens[0], str)):
        raise Refusal("its metadata has no list of strings in tokenizer.ggml.tokens.")
    return [text or f"[EMPTY_{token}]" for token, text in enumerate(tokens)]


def _kinds(values: Mapping[str, Any], tokens: list[str]) -> list[int]:
    """Returns each token's `TokenType`. Converters often fail to mark an end token as a control token."""
    metadata = Metadata(values, "tokenizer.ggml")
    stored = metadata.sizes("token_type", len(tokens))
    if not set(stored) <= set(TokenType):
        raise metadata.wrong("token_type", f"integers from {min(TokenType):d} to {max(TokenType):d}")
    corrected = dict.fromkeys(END_TOKENS, TokenType.CONTROL)
    if "<|return|>" in tokens and "<|call|>" in tokens:
        corrected |= dict.fromkeys(HARMONY_MARKERS, TokenType.USER_DEFINED)
    return [corrected.get(text, kind) for text, kind in zip(tokens, stored, strict=True)]


def special_ids(values: Mapping[str, Any], keys: Mapping[str, str] = SPECIAL_IDS) -> dict[str, int]:
    """Returns the ids of those special tokens that the file has, under the names that `keys` gives them."""
    metadata, count = Metadata(values, "tokenizer.ggml"), len(_tokens(values))
    defaults = SENTENCEPIECE_IDS if metadata.text("model") == "llama" else {}
    ids = {name: metadata.size(key, defaults.get(name, -1), least=0) for name, key in keys.items()}
    for name, token in ids.items():
        if token >= count:
            raise metadata.wrong(keys[name], f"less than {count}, the number of tokens")
    return {name: token for name, token in ids.items() if token >= 0}


def end_tokens(values: Mapping[str, Any]) -> list[int]:
    """Returns the ids that end an answer."""
    tokens = _tokens(values)
    # "</s>" ends an answer only if the file marks it as a control token. For Qwen and Gemma, it is a tag of HTML.
    texts, kinds = END_TOKENS | {"</s>"}, _kinds(values, tokens)
    found = [token for token, text in enumerate(tokens) if text in texts and kinds[token] == TokenType.CONTROL]
    return list(dict.fromkeys([*special_ids(values, END_IDS).values(), *found]))


def unpadded(values: Mapping[str, Any]) -> tuple[list[str], list[int]]:
    """Returns the tokenizer's tokens and their types.

    The converter pads the vocabulary to the embedding's rows. An id that the tokenizer lacks decodes to nothing.
    """
    tokens, ids = _tokens(values), special_ids(values)
    kinds = _kinds(values, tokens)
    while len(tokens) > max(ids.values(), default=0) + 1 and kinds[-1] == TokenType.UNUSED:
        tokens.pop()
        kinds.pop()
    return tokens, kinds


def write(values: Mapping[str, Any], folder: Path) -> None:
    """Writes tokenizer.json, tokenizer_config.json and the chat templates. `values` is the file's metadata."""
    metadata, ids, (tokens, kinds) = Metadata(values, "tokenizer.ggml"), special_ids(values), unpadded(values)
    tokenizer = vocabulary.build(metadata, tokens, kinds)
    tokenizer.add_tokens(_added_tokens(values, tokens, kinds))
    added = _added_around_text(metadata, ids)
    if added:
        single = [piece for piece in ("bos", "$A", "eos") if piece in (*added, "$A")]
        pair = single + [piece.replace("$A", "$B") for piece in single]
        pieces = [{"id": name, "ids": [ids[name]], "tokens": [tokens[ids[name]]]} for name in added]
        tokenizer.post_processor = processors.TemplateProcessing(single, pair, pieces)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    config |= {f"{name}_token": tokens[token] for name, token in ids.items() if _is_named(name, kinds[token], added)}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
    _write_templates(Metadata(values, "tokenizer"), tokens[ids["bos"]] if "bos" in added else "", folder)


def _is_named(name: str, kind: int, added: list[str]) -> bool:
    """transformers hides every token that the config names, and Qwen's files give "," as a BOS that is never used."""
    return kind != TokenType.NORMAL or name in ("eos", *added)


def _added_tokens(values: Mapping[str, Any], tokens: list[str], kinds: list[int]) -> list[AddedToken]:
    """Returns the tokens that are found in a text before it is split into words. Decoding can skip the special ones."""
    name = Metadata(values, "general").text("name", "").lower()
    is_phi3 = "phi-3" in name or "phi3" in name  # its markers swallow the white space that follows them
    return [
        AddedToken(
            text,
            special=kind != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for text, kind in zip(tokens, kinds, strict=True)
        if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    ]


def _added_around_text(metadata: Metadata, ids: Mapping[str, int]) -> list[str]:
    """Returns which of "bos" and "eos" are added to every text."""
    model = metadata.text("model")
    # The pre-tokenizers that keep whole words are Llama 3's and Mistral's, whose models need BOS.
    by_default = model == "llama" or metadata.text("pre", "default") in vocabulary.WHOLE_WORDS
    adds_bos = metadata.flag("add_bos_token", by_default) or model == "gemma4"  # Gemma 4's early files say no
    added = [name for name, adds in (("bos", adds_bos), ("eos", metadata.flag("add_eos_token", False))) if adds]
    for name in added:
        if name not in ids:
            raise Refusal(f"its texts need a {name.upper()} token, but it has no tokenizer.ggml.{SPECIAL_IDS[name]}.")
    return added


def _write_templates(metadata: Metadata, bos: str, folder: Path) -> None:
    """`bos` is the token that must start a prompt, if any."""
    for key, name in TEMPLATE_FILES.items():
        if template := metadata.text(key, ""):
            # llama.cpp adds BOS to a rendered prompt, so a file's template may leave it out. SGLang adds none.
            if bos and bos not in template and "bos_token" not in template:
                template = "{{ bos_token }}" + template
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(template, encoding="utf-8")
