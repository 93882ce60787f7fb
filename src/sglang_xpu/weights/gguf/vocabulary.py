"""Builds a `tokenizers.Tokenizer` that gives llama.cpp's token ids, from the vocabulary in a GGUF file's metadata.

transformers' own builder differs from llama.cpp: it normalises some texts, ignores `add_space_prefix`, and takes a
pre-tokenizer that it does not know for GPT-2's. So we take only its patterns, and its recovery of merges.
"""

import math
from collections import Counter
from collections.abc import Sequence

from gguf import TokenType
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from sglang_xpu.weights.gguf.metadata import Metadata
from sglang_xpu.weights.refusal import Refusal

SPACE = "▁"  # how SentencePiece writes a space
# With these pre-tokenizers, a word that is in the vocabulary is one token, whatever the merges would make of it.
WHOLE_WORDS = {"llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "jina-v5-nano", "lfm2"}
WHOLE_WORDS |= {"tekken", "pixtral"}
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")


def splits() -> dict[str, Sequence[str]]:
    """Maps each value of tokenizer.ggml.pre that we follow to the patterns that split a text into words, in turn."""
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    known: dict[str, Sequence[str]] = {name: [pattern] for name, pattern in GGUF_PRE_TOKENIZER_SPLITS.items()}
    known |= dict.fromkeys(("gpt-2", "phi-2", "olmo", "granite-docling"), (_GPT2,))
    known |= dict.fromkeys(("smollm", "refact", "starcoder", "command-r"), (r"\p{N}", _GPT2))
    return known | {"pixtral": known["tekken"], "deepseek-coder": _DEEPSEEK_CODER}


def build(metadata: Metadata, tokens: list[str], kinds: list[int]) -> Tokenizer:
    """Returns the tokenizer, without its special tokens. `metadata` has the prefix "tokenizer.ggml"."""
    builders = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma4}
    if (model := metadata.text("model")) not in builders:
        raise metadata.wrong("model", f"one of {', '.join(builders)} to be served")
    ids = {text: token for token, text in enumerate(tokens)}
    if len(ids) < len(tokens):
        raise Refusal(f"tokenizer.ggml.tokens in its metadata has {Counter(tokens).most_common(1)[0][0]!r:.40} twice.")
    if model != "llama":
        metadata.expect("metaspace.prepend_scheme", "never")
    return builders[model](metadata, ids, kinds)


def _stored_merges(metadata: Metadata, ids: dict[str, int]) -> list[tuple[str, str]]:
    stored = metadata.values.get("tokenizer.ggml.merges")
    if not (isinstance(stored, list) and all(isinstance(merge, str) for merge in stored)):
        raise metadata.wrong("merges", "a list of strings")
    merges = []
    for merge in stored:
        cut = merge.find(" ", 1)
        left, right = merge[:cut], merge[cut + 1 :]
        if cut < 0 or left not in ids or right not in ids or left + right not in ids:
            raise Refusal(f"tokenizer.ggml.merges in its metadata has {merge!r:.40}, which its tokens do not fit.")
        merges.append((left, right))
    return merges


def _byte_level(metadata: Metadata, ids: dict[str, int], kinds: list[int]) -> Tokenizer:
    if (name := metadata.text("pre", "default")) not in splits():
        advice = " An old converter wrote this file, so get a newer one." if name == "default" else ""
        raise Refusal(f"its tokenizer.ggml.pre is {name!r:.40}, and we do not know how that splits a text.{advice}")
    tokenizer = Tokenizer(models.BPE(ids, _stored_merges(metadata, ids), ignore_merges=name in WHOLE_WORDS))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splits()[name]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(metadata: Metadata, ids: dict[str, int], kinds: list[int]) -> Tokenizer:
    """SentencePiece stores no merges. It joins the two neighbours that make the token with the highest score."""
    from transformers.tokenization_utils_base import generate_merges

    stored = metadata.values.get("tokenizer.ggml.scores")
    is_numbers = isinstance(stored, list) and all(type(each) in (int, float) and math.isfinite(each) for each in stored)
    if not (stored and is_numbers and len(stored) >= len(ids)):
        raise metadata.wrong("scores", "a finite number for each token")
    scores = {text: stored[token] for text, token in ids.items() if kinds[token] == TokenType.NORMAL}
    if len(set(scores.values())) == 1:  # the converter had no scores, but SentencePiece lists its best tokens first
        scores = {text: -ids[text] for text in scores}
    return _with_byte_fallback(ids, generate_merges(ids, scores), metadata.flag("add_space_prefix", True))


def _gemma4(metadata: Metadata, ids: dict[str, int], kinds: list[int]) -> Tokenizer:
    return _with_byte_fallback(ids, _stored_merges(metadata, ids), adds_space=False)


def _with_byte_fallback(ids: dict[str, int], merges: list[tuple[str, str]], adds_space: bool) -> Tokenizer:
    """With `adds_space`, a space goes before the text, and before each stretch of it that follows a special token."""
    for name in (f"<0x{byte:02X}>" for byte in range(0x80, 0xC0)):  # every character beyond ASCII has one of these
        if name not in ids:
            raise Refusal(f"tokenizer.ggml.tokens in its metadata has no {name}, so it cannot spell every text.")
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    encoding = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        encoding.insert(0, normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return tokenizer
