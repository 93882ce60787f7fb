"""The tokenizer of a GGUF file follows llama.cpp's rules. tests/engine/test_gguf_vocabularies.py has the real ones."""

import pytest
import transformers as hf
from gguf import TokenType
from tokenizers import pre_tokenizers

from sglang_xpu.weights.gguf import tokenizer
from sglang_xpu.weights.refusal import Refusal

MARKERS = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
MARKERS |= {"<|end|>": TokenType.USER_DEFINED, "<think>": TokenType.USER_DEFINED}
BYTES = {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
SCORES = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -2.0, "bc": -1.0, "▁a": -3.0}
LETTERS = sorted(pre_tokenizers.ByteLevel.alphabet())


def fields(kinds, **more):
    values = {"tokens": list(kinds), "token_type": [int(kind) for kind in kinds.values()]} | more
    return {f"tokenizer.ggml.{key}": value for key, value in values.items() if value is not None}


def sentencepiece(**more):
    kinds = MARKERS | BYTES | dict.fromkeys(SCORES, TokenType.NORMAL) | {"[PAD268]": TokenType.UNUSED}
    return fields(kinds, **{"model": "llama", "scores": [SCORES.get(text, 0.0) for text in kinds]} | more)


def byte_level(markers=("<|im_end|>",), **more):
    kinds = dict.fromkeys([*LETTERS, "12", "ab", "abc", "</s>"], TokenType.NORMAL)
    kinds |= dict.fromkeys(markers, TokenType.CONTROL)
    return fields(kinds, **{"model": "gpt2", "pre": "qwen2", "merges": ["1 2", "a b"], "bos_token_id": 11} | more)


@pytest.fixture
def load(tmp_path_factory):
    def load(values):
        tokenizer.write(values, folder := tmp_path_factory.mktemp("tokenizer"))
        return hf.PreTrainedTokenizerFast.from_pretrained(folder)

    return load


def pieces(words, text):
    return " ".join(words.convert_ids_to_tokens(words.encode(text)))


def test_sentencepiece_merges_by_score_and_adds_a_space_after_each_marker(load):
    words = load(sentencepiece())
    assert pieces(words, "abc é<think>ab") == "<s> ▁a bc ▁ <0xC3> <0xA9> <think> ▁ ab"
    assert pieces(words, " a") == "<s> ▁ ▁a"
    assert words.decode([*words.encode("abc é<think><|end|>"), 268], skip_special_tokens=True) == "abc é<think>"
    assert tokenizer.end_tokens(sentencepiece()) == [2, 3]


def test_sentencepiece_s_options(load):
    bare = load(sentencepiece(add_space_prefix=False, add_bos_token=False, add_eos_token=True))
    assert pieces(bare, "abc") == "a bc </s>" and bare.decode(bare.encode(" a")) == " a</s>"
    assert pieces(load(sentencepiece(scores=[-1000.0] * 269)), "abc") == "<s> ▁ ab c"
    assert pieces(load(sentencepiece() | {"general.name": "Phi 3"}), "<|end|>\na") == "<s> <|end|> ▁ <0x0A> a"
    assert pieces(load(sentencepiece() | {"general.name": "Phi3"}), "<|end|>\na") == "<s> <|end|> ▁a"


@pytest.mark.parametrize(
    ("pre", "expected"), [("qwen2", "ab c 1 2"), ("llama-bpe", ", abc 12"), ("dbrx", "ab c 12"), ("smollm", "ab c 1 2")]
)
def test_the_pre_tokenizer_decides_the_words_and_bos(pre, expected, load):
    assert pieces(load(byte_level(pre=pre)), "abc12") == expected


def test_ordinary_text_is_never_special_and_is_not_normalised(load):
    words, text = load(byte_level()), "a, e\u0301 </s> ."
    assert words.decode(words.encode(text + "<|im_end|>"), skip_special_tokens=True) == text
    assert tokenizer.end_tokens(byte_level()) == [260]


def test_gpt_oss_s_answer_goes_on_after_a_message_ends(load):
    values = byte_level(markers=("<|return|>", "<|call|>", "<|end|>", "<|start|>"))
    assert tokenizer.end_tokens(values) == [260, 261]
    assert load(values).decode([262, 263, 260], skip_special_tokens=True) == "<|end|><|start|>"


@pytest.mark.parametrize("start", ["", "<s>", "{{ bos_token }}"])
def test_a_prompt_has_one_bos_and_tools_select_their_template(start, load):
    templates = {"tokenizer.chat_template": start + "plain\n", "tokenizer.chat_template.tool_use": start + "\ntools"}
    render, messages = load(sentencepiece() | templates).apply_chat_template, [{"role": "user", "content": "a"}]
    assert render(messages, tokenize=False) == "<s>plain"
    assert render(messages, tools=[{"name": "f"}], tokenize=False) == "<s>\ntools"


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (byte_level(model="t5"), "tokenizer.ggml.model in its metadata is 't5'"),
        (byte_level(pre="kimi-k2"), "tokenizer.ggml.pre is 'kimi-k2'"),
        (byte_level(pre=None), "An old converter"),
        (byte_level(merges=None), "tokenizer.ggml.merges"),
        (byte_level(merges=["b a"]), "has 'b a'"),
        (byte_level(tokens=["a"] * 261), "has 'a' twice"),
        (byte_level(token_type=[9] * 261), "tokenizer.ggml.token_type"),
        (byte_level(eos_token_id=261), "tokenizer.ggml.eos_token_id"),
        (byte_level(add_eos_token=True), "no tokenizer.ggml.eos_token_id"),
        (sentencepiece(scores=[0.0]), "tokenizer.ggml.scores"),
        (fields(MARKERS, model="llama", scores=[0.0] * 5), "has no <0x80>"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(values, words, tmp_path):
    with pytest.raises(Refusal, match=words):
        tokenizer.write(values, tmp_path)
