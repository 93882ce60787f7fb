"""A GGUF header is either understood or refused by name, quickly."""

import functools
import json
import struct
import tempfile
import time
import tracemalloc
from pathlib import Path

import gguf
import hypothesis
import hypothesis.strategies as st
import pytest
import torch

from sglang_xpu.weights.gguf import architectures, folder, header
from sglang_xpu.weights.matrix import Matrix
from sglang_xpu.weights.refusal import Refusal
from tests.harness import gguf_files

MOST_SECONDS, MOST_BYTES = 2, 64 << 20  # of CPU time and of Python's memory, for one header
# Nothing else in a file constrains these values, so a damaged one describes another valid model.
FREE_VALUES = {
    "llama.context_length": "max_position_embeddings",
    "llama.attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "llama.rope.freq_base": "rope_parameters",
}


def served(path):
    """Returns the model's configuration, less its token ids, and the values of its weights."""
    found = folder.for_model(str(path))
    config = json.loads((found / "config.json").read_text())
    weights = {
        name: each.values(torch.float32) if isinstance(each, Matrix) else each for name, each in folder.weights(found)
    }
    return {key: value for key, value in config.items() if not key.endswith("_token_id")}, weights


@functools.cache
def intact():
    return served(gguf_files.llama().folder)


def test_the_header_is_the_one_that_the_gguf_package_reads():
    path = Path(gguf_files.llama().folder)
    ours, theirs = header.read([path]), gguf.GGUFReader(path)
    fields = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert ours.metadata == fields
    assert ours.tensors == {
        each.name: (each.tensor_type.name, tuple(each.shape[::-1]), path, each.data_offset, each.n_bytes)
        for each in theirs.tensors
    }


def test_llama_3_s_rope_is_recovered_from_its_divisors():
    assert intact()[0]["rope_parameters"] == gguf_files.LLAMA3_ROPE


def test_a_file_that_changes_gets_a_new_folder(tmp_path):
    path = gguf_files.copy_of(gguf_files.llama(), tmp_path)
    first = folder.for_model(str(path))
    assert folder.for_model(str(path)) == first
    sampling = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.penalty_repeat": 1.1}
    gguf_files.copy_of(gguf_files.llama(metadata=sampling), tmp_path)
    defaults = json.loads((folder.for_model(str(path)) / "generation_config.json").read_text())
    assert (defaults["temperature"], defaults["top_k"], defaults["repetition_penalty"]) == (0.6, 20, 1.1)


def test_a_template_cannot_leave_the_sandbox():
    import jinja2
    import transformers

    made = gguf_files.llama(metadata={"tokenizer.chat_template": "{{ messages.__class__.__base__ }}"})
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder.for_model(made.folder))
    with pytest.raises(jinja2.exceptions.SecurityError):
        tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}])


def after(marker, skip, code, value):
    """Returns a change that writes a number `skip` bytes after the first `marker`."""

    def change(data):
        start, packed = data.index(marker) + len(marker) + skip, struct.pack(code, value)
        return data[:start] + packed + data[start + len(packed) :]

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:-100], "model.gguf is truncated"),
        (lambda data: data[:1000], "model.gguf ends inside its header"),
        (lambda data: b"<html>" + data, "model.gguf is not a GGUF file"),
        (after(b"GGUF", 0, ">I", 3), "version 50331648 of GGUF"),
        (after(b"GGUF", 4, "<Q", 1 << 60), "claims 1,152,921,504,606,846,976 tensors"),
        (after(b"tokenizer.ggml.tokens", 8, "<Q", 1 << 40), "items in tokenizer.ggml.tokens"),
        (after(b"token_embd.weight", 20, "<I", 99), "token_embd.weight in .* has the unknown type 99"),
        (after(b"llama.block_count", 4, "<I", 1 << 27), "llama.block_count in its metadata is 134217728"),
        (after(b"llama.block_count", 4, "<I", 3), "blk.2.attn_norm.weight is missing"),
        (after(b"llama.block_count", 4, "<I", 1), "no place for blk.1."),
        (after(b"llama.feed_forward_length", 4, "<I", 96), r"ffn_gate.weight has the shape \[128, 64\], but"),
        (after(b"llama.rope.freq_base", 4, "<f", 500.0), "rope_freqs.weight scales the rope frequencies in another"),
        (lambda data: data.replace(b"llama", b"mamba"), "the architecture 'mamba'. These are served: gemma3"),
    ],
)
def test_damage_is_named(tmp_path, change, cause):
    with pytest.raises(Refusal, match=cause):
        served(gguf_files.copy_of(gguf_files.llama(), tmp_path, change))


def test_a_missing_part_is_named():
    path = Path(gguf_files.llama(metadata={"split.no": 0, "split.count": 2}).folder)
    with pytest.raises(Refusal, match="one of 2 parts, but 1 were found"):
        header.read([path])
    with pytest.raises(Refusal, match=r"second.gguf is missing"):
        header.read([path, path.with_name("second.gguf")])


def test_a_type_that_is_not_served_is_named():
    found = header.read([Path(gguf_files.llama().folder)])
    found.tensors["output.weight"] = found.tensors["output.weight"]._replace(type="TQ1_0")
    with pytest.raises(Refusal, match=r"output.weight has the type TQ1_0. These are served: F32, F16, BF16, "):
        architectures.describe(found)


def test_mixtral_and_experts_whose_gate_and_up_differ_in_type_are_refused():
    found = header.read([Path(gguf_files.llama(num_hidden_layers=1).folder)])
    for part in "gate", "up", "down":
        entry = found.tensors.pop(f"blk.0.ffn_{part}.weight")
        found.tensors[f"blk.0.ffn_{part}_exps.weight"] = entry._replace(shape=(4, *entry.shape))
    found.tensors["blk.0.ffn_gate_inp.weight"] = entry._replace(type="F32", shape=(4, 64))
    found.metadata.update({"llama.expert_count": 4, "llama.expert_used_count": 2})
    with pytest.raises(Refusal, match="llama with experts, as Mixtral has"):
        architectures.describe(found)
    for part in "q", "k":
        found.tensors[f"blk.0.attn_{part}_norm.weight"] = entry._replace(type="F32", shape=(16,))
    metadata = {key.replace("llama.", "qwen3moe."): value for key, value in found.metadata.items()}
    metadata |= {"general.architecture": "qwen3moe", "qwen3moe.expert_feed_forward_length": 128}
    found = found._replace(metadata=metadata)
    assert architectures.describe(found).config["num_experts"] == 4
    found.tensors["blk.0.ffn_up_exps.weight"] = found.tensors["blk.0.ffn_up_exps.weight"]._replace(type="Q4_0")
    with pytest.raises(Refusal, match=r"ffn_gate_exps.weight is Q8_0 and blk.0.ffn_up_exps.weight is Q4_0"):
        architectures.describe(found)


def test_a_key_that_could_change_the_answers_is_refused_unless_the_user_insists(monkeypatch):
    path = gguf_files.llama(metadata={"llama.attention.clamp_kqv": 8.0}).folder
    with pytest.raises(Refusal, match=r"llama.attention.clamp_kqv, which we do not follow"):
        served(path)
    monkeypatch.setenv("SGLANG_XPU_INSIST", "1")
    assert served(path)[0] == intact()[0]


@functools.cache
def header_fields():
    """Returns each field's key and its range of bytes. Drawing a field first keeps damage from landing all in one."""
    reader = gguf.GGUFReader(gguf_files.llama().folder)
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]
    return [(each.name, range(each.offset, each.offset + sum(part.nbytes for part in each.parts))) for each in fields]


@hypothesis.settings(max_examples=300, derandomize=True, deadline=None, database=None)
@hypothesis.given(st.data())
def test_a_damaged_header_is_refused_by_name_or_served_rightly(data):
    key, span = data.draw(st.sampled_from(header_fields()))
    start = data.draw(st.sampled_from(span))
    new = data.draw(st.binary(min_size=1, max_size=8) | st.sampled_from([b"\xff" * 8, b"\0" * 8]))[: span.stop - start]
    removed = data.draw(st.sampled_from([len(new), len(new), len(new), 0]))  # 0 inserts the bytes
    (right_config, right_weights), began = intact(), time.process_time()
    with tempfile.TemporaryDirectory() as scratch:
        path = gguf_files.copy_of(gguf_files.llama(), scratch, lambda old: old[:start] + new + old[start + removed :])
        tracemalloc.start()
        try:
            config, weights = served(path)
        except Refusal as refusal:
            assert any(
                word in str(refusal) for word in ("model.gguf", ".weight", "llama.", "general.", "token", "arch")
            )
            return
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < MOST_BYTES and time.process_time() - began < MOST_SECONDS
        # Some types take the same bytes, such as F16 and BF16. No reader can tell that one has replaced the other.
        types = (
            [each.tensor_type for each in gguf.GGUFReader(file).tensors] for file in (path, gguf_files.llama().folder)
        )
        if key in header.read([path]).tensors and next(types) != next(types):
            return
    assert {field for field in right_config if config[field] != right_config[field]} <= {FREE_VALUES.get(key)}
    torch.testing.assert_close(weights, right_weights, rtol=0, atol=0)
