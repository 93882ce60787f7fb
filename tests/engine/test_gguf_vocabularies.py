"""The tokenizer that SGLang loads for a GGUF file gives llama.cpp's ids, and a real model has its perplexity."""

import functools
import json
import math
import statistics
from pathlib import Path

import pytest
from gguf import TokenType

from sglang_xpu.weights.gguf import header, tokenizer
from sglang_xpu.weights.gguf.folder import FILE_LIST
from tests.harness import TORCH, llama_cpp, llama_cpp_text, serve
from tests.harness.child import Child

pytestmark = [pytest.mark.simulator, pytest.mark.full]

# Maps each vocabulary in llama.cpp's source to the model type whose config.json lies beside its tokenizer.
RECORDED = {"llama-spm": "mistral", "llama-bpe": "llama", "qwen2": "qwen2", "qwen35": "qwen3_5", "phi-3": "phi3"}
RECORDED |= {"gemma-4": "gemma4_text", "refact": "granite", "starcoder": "granite", "gpt-2": "llama"}
RECORDED |= {"deepseek-coder": "llama", "command-r": "llama"}
PROSE = llama_cpp.SOURCE / "docs/build.md"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MARKED = TokenType.CONTROL, TokenType.USER_DEFINED


def with_pre_tokenizer(name):
    return lambda values: {"tokenizer.ggml.pre": name, "tokenizer.ggml.add_bos_token": None}


def as_gemma3(values):
    """Gemma 3 has nearly Gemma 4's tokens, but with scores, and with each run of spaces as a user-defined token."""
    tokens, kinds = list(values["tokenizer.ggml.tokens"]), list(values["tokenizer.ggml.token_type"])
    for token, text in enumerate(tokens):
        if len(text) > 1 and not text.strip("▁"):
            tokens[token], kinds[token] = " " * len(text), int(TokenType.USER_DEFINED)
    fields = {"model": "llama", "tokens": tokens, "token_type": kinds, "merges": None, "add_space_prefix": False}
    fields["scores"] = [-float(token) for token in range(len(tokens))]
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


# llama.cpp's source has no vocabulary of these families, so another family's tokens are put under their rules.
BORROWED = {
    "gemma3": ("gemma-4", as_gemma3, "gemma3_text"),
    "gpt-oss and Phi-4-mini": ("llama-bpe", with_pre_tokenizer("gpt-4o"), "gpt_oss"),
    "Mistral's tekken": ("llama-bpe", with_pre_tokenizer("tekken"), "ministral3"),
    "Granite 4 and Phi-4": ("llama-bpe", with_pre_tokenizer("dbrx"), "granite"),
}


def _round_trips(folder, texts, add_special_tokens):
    from sglang.srt.hf_transformers import get_tokenizer
    from sglang.srt.plugins import load_plugins

    load_plugins()
    words = get_tokenizer(str(folder))
    ids = [words.encode(text, add_special_tokens=add_special_tokens) for text in texts]
    return ids, [words.decode(each) for each in ids]


@pytest.fixture(scope="module")
def round_trips():
    with Child() as child:
        yield functools.partial(child.call, _round_trips)


def write_tokenizer(path, folder, model_type):
    values = header.read_part(Path(path)).metadata
    tokenizer.write(values, folder)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / FILE_LIST).write_text(json.dumps([str(path)]))
    return values


def assert_as_llama_tokenize(path, values, folder, round_trips):
    """The text has llama.cpp's own test texts, some prose, and the vocabulary's markers among words and spaces."""
    tokens, kinds = values["tokenizer.ggml.tokens"], values["tokenizer.ggml.token_type"]
    markers = [text for text, kind in zip(tokens, kinds, strict=True) if kind in MARKED and text != "</s>"]
    marked = [f"{marker}a{marker} b {marker}\n{marker}{marker}" for marker in markers[:40] + markers[-40:]]
    text = "\n".join([*llama_cpp_text.recorded_ids("qwen2"), *marked, "cafe\u0301", PROSE.read_text()[:20_000]])
    expected, ends = llama_cpp_text.token_ids(path, text, folder)
    assert round_trips(folder, [text], True)[0] == [expected]
    html_tags = {token for token in ends if tokens[token] == "</s>" and kinds[token] != TokenType.CONTROL}
    assert set(tokenizer.end_tokens(values)) == ends - html_tags


@pytest.mark.parametrize("name", RECORDED)
def test_the_ids_are_llama_cpp_s_and_decode_to_the_text(name, round_trips, tmp_path):
    path, expected = llama_cpp_text.vocabulary(name), llama_cpp_text.recorded_ids(name)
    values = write_tokenizer(path, tmp_path, RECORDED[name])
    assert len(expected) > 40
    assert round_trips(tmp_path, list(expected), False) == (list(expected.values()), list(expected))
    assert_as_llama_tokenize(path, values, tmp_path, round_trips)


@pytest.mark.parametrize("family", BORROWED)
def test_the_rules_of_the_other_families(family, round_trips, tmp_path):
    name, change, model_type = BORROWED[family]
    path = llama_cpp_text.changed_vocabulary(name, tmp_path / "vocabulary.gguf", change)
    assert_as_llama_tokenize(path, write_tokenizer(path, tmp_path, model_type), tmp_path, round_trips)


def test_smollm2_in_q4_k_m_has_llama_cpp_s_perplexity(round_trips, tmp_path):
    path, context, chunks = llama_cpp_text.from_the_hub(SMOLLM2, "Q4_K_M"), 512, 6
    assert_as_llama_tokenize(path, write_tokenizer(path, tmp_path, "llama"), tmp_path, round_trips)
    (ids,), _ = round_trips(tmp_path, [PROSE.read_text()], True)
    logprobs = []
    with serve(path, env=TORCH, dtype=None, context_length=1024) as engine:
        for start in range(0, chunks * context, context):
            options = {"return_logprob": True, "logprob_start_len": context // 2}
            output = engine.generate(
                input_ids=ids[start : start + context], sampling_params={"max_new_tokens": 0}, **options
            )
            logprobs += [logprob for logprob, *_ in output["meta_info"]["input_token_logprobs"][1:]]
    assert len(logprobs) == chunks * (context // 2 - 1)
    ours, theirs = math.exp(-statistics.fmean(logprobs)), llama_cpp_text.perplexity(path, PROSE, context, chunks)
    print(f"Perplexity: {ours:.3f} here, and {theirs:.3f} in llama.cpp")
    assert ours == pytest.approx(theirs, rel=0.01)
