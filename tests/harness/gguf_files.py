"""Small GGUF files that the `gguf` package writes, each with a twin: a folder that holds its dequantised values."""

import json
import math
from pathlib import Path

import gguf
import tokenizers
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.harness import models, tokenising
from tests.harness.building import variant
from tests.harness.quantised import Made

# Tokens 0 to 255 are bytes. llama.cpp needs a merge, so one merged token follows them, and then the special tokens.
TOKENS = [
    *(letter for _, letter in sorted(bytes_to_unicode().items())),
    "!!",
    "<|endoftext|>",
    "<|im_end|>",
    "<|im_start|>",
]
TOKENS += [*tokenising.QWEN_SPECIAL[1:], "<start_of_image>", "<end_of_image>"]
FIRST_SPECIAL = 257
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
# The types differ among q, k and v, as they do in published files.
MIXED = {"attn_q": "Q4_0", "attn_k": "Q8_0", "attn_v": "F16", "ffn_down": "Q5_1", "": "Q8_0"}


def tokenizer(template=tokenising.CHATML):
    vocabulary = {text: token for token, text in enumerate(TOKENS[:FIRST_SPECIAL])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("!", "!")]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(TOKENS[FIRST_SPECIAL:])
    special = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def llama(types=MIXED, metadata=None, **config):
    """Returns a Llama with Llama 3's rope. `types` maps the start of a tensor's name within its block to its type.

    `metadata` adds keys to the file, or replaces them.
    """
    model = models.llama(**{"vocab_size": len(TOKENS), "rope_parameters": dict(LLAMA3_ROPE)} | config)
    folder = variant(model, ("gguf", types, metadata), lambda folder: _write(folder, types, metadata or {}))
    return Made(f"{folder}/file/model.gguf", folder)


def _write(folder, types, metadata):
    """Writes the file as the converter would, and replaces the folder's weights with the file's values."""
    config, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    (folder / "file").mkdir()
    writer = gguf.GGUFWriter(folder / "file/model.gguf", "llama")
    for key, value in (_metadata(config) | metadata).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.add_tensor("rope_freqs.weight", _rope_divisors(config["head_dim"]).numpy())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in weights.items():
        stored = names.get_name(name, try_suffixes=(".weight",))
        kind = next(kind for start, kind in types.items() if stored.split(".")[-2].startswith(start))
        kind = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        data = gguf.quantize(weight.numpy(), kind)
        weights[name] = torch.tensor(gguf.dequantize(data, kind))
        if stored.endswith(("attn_q.weight", "attn_k.weight")):
            data = data.reshape(-1, 2, config["head_dim"] // 2, data.shape[-1]).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(stored, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def _metadata(config):
    kinds = [gguf.TokenType.NORMAL] * FIRST_SPECIAL + [gguf.TokenType.CONTROL] * (len(TOKENS) - FIRST_SPECIAL)
    return {
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "llama.rope.freq_base": LLAMA3_ROPE["rope_theta"],
        "llama.rope.dimension_count": config["head_dim"],
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": [int(kind) for kind in kinds],
        "tokenizer.ggml.merges": ["! !"],
        "tokenizer.ggml.eos_token_id": TOKENS.index("<|im_end|>"),
        "tokenizer.chat_template": tokenising.CHATML,
    }


def _rope_divisors(head_size):
    """Returns the number by which Llama 3's scaling divides each frequency, as Meta's code defines it."""
    rope, divisors = LLAMA3_ROPE, []
    for pair in range(head_size // 2):
        turns = rope["original_max_position_embeddings"] / (2 * math.pi * rope["rope_theta"] ** (2 * pair / head_size))
        smooth = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
        divisors.append(
            1.0 if smooth > 1 else rope["factor"] if smooth < 0 else 1 / ((1 - smooth) / rope["factor"] + smooth)
        )
    return torch.tensor(divisors)


def copy_of(made, folder, change=lambda data: data, name="model.gguf"):
    """Returns the path of a copy of the file, whose bytes have been through `change`."""
    (path := Path(folder, name)).write_bytes(change(Path(made.folder).read_bytes()))
    return path
