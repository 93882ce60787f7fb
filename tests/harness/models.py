"""Tiny random models, and adapters for them as peft writes them. Each is made once, so edit only a copy."""

import hashlib
import os
import tempfile

import torch

from tests.harness import reference, rig

LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
}


def _once(key, write):
    folder = rig.scratch() / hashlib.sha256(repr(key).encode()).hexdigest()[:12]
    if not folder.exists():
        draft = tempfile.mkdtemp(dir=rig.scratch())
        with torch.random.fork_rng(devices=[]):
            write(draft)
        try:
            os.rename(draft, folder)
        except OSError:
            if not folder.exists():  # else another test process was quicker
                raise
    return str(folder)


def tiny(config, auto_class=None):
    """A model of any architecture. Biases and norms are random too, so that one that is ignored shows."""

    def write(folder):
        import transformers

        torch.manual_seed(0)
        network = (auto_class or transformers.AutoModelForCausalLM).from_config(config)
        for name, weight in network.named_parameters():
            if weight.ndim == 1 and ("norm" in name or name.endswith(".bias")):
                weight.data += 0.1 * torch.randn_like(weight)
        network.save_pretrained(folder)

    return _once((config.to_json_string(), auto_class), write)


def llama(**config):
    import transformers

    return tiny(transformers.LlamaConfig(**SIZES | config))


def qwen2(**config):
    import transformers

    return tiny(transformers.Qwen2Config(**SIZES | config))


def adapter(model, seed=0, std=0.05, **config):
    """Every trainable tensor is moved by noise of size `std`. `config` is for `peft.LoraConfig`."""
    config = {"r": 8, "lora_alpha": 16, "target_modules": LINEAR} | config

    def write(folder):
        import peft

        network = reference.load_network(model)
        torch.manual_seed(seed)
        network = peft.get_peft_model(network, peft.LoraConfig(**config))
        for weight in network.parameters():
            if weight.requires_grad:
                weight.data += std * torch.randn_like(weight)
        network.save_pretrained(folder, save_embedding_layers=False)

    return _once((model, seed, std, config), write)
