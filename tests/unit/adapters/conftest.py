import pytest
import torch
import transformers

from sglang_xpu.adapters import Layout, SavedWeight, Target

HIDDEN, KV, INNER, WORDS = 32, 16, 48, 40


@pytest.fixture(scope="package")
def base(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=HIDDEN,
        intermediate_size=INNER,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    folder = tmp_path_factory.mktemp("base")
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="package")
def layout(base):
    """The base model as SGLang fuses it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    embedding, head = (
        SavedWeight(each.detach(), 0, each.data_ptr())
        for each in (model.model.embed_tokens.weight, model.lm_head.weight)
    )
    targets = [
        Target("model.embed_tokens", "embed_tokens", WORDS, (HIDDEN,), base=embedding),
        Target("lm_head", "lm_head", HIDDEN, (WORDS,), base=head),
    ]
    for layer in ("model.layers.0", "model.layers.1"):
        targets += [
            Target(f"{layer}.self_attn.qkv_proj", "qkv_proj", HIDDEN, (HIDDEN, KV, KV)),
            Target(f"{layer}.self_attn.o_proj", "o_proj", HIDDEN, (HIDDEN,)),
            Target(f"{layer}.mlp.gate_up_proj", "gate_up_proj", HIDDEN, (INNER, INNER)),
            Target(f"{layer}.mlp.down_proj", "down_proj", INNER, (HIDDEN,)),
        ]
    return Layout(targets, torch.float32, model_type="llama")
