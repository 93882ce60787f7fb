"""A tiny model for each thing that an attention layer can ask for. Every window is 8 tokens."""

import json
import shutil
from pathlib import Path

import tokenizers
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.harness import models, rig

SIZES = models.SIZES | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DTYPE = "bfloat16" if rig.ON_GPU else "float32"
MIXED = ["sliding_attention", "full_attention"]
GEMMA = SIZES | {"head_dim": 32, "sliding_window": 8, "layer_types": MIXED, "tie_word_embeddings": True}


def _saved(config, auto_class=None, finish=None, **hub):
    """`hub` is what its config.json on the Hub has besides. Only transformers' eager attention has soft caps."""
    source = Path(models.tiny(config, auto_class))

    def write(folder):
        shutil.copytree(source, folder, dirs_exist_ok=True)
        fields = json.loads((source / "config.json").read_text())
        theta = {name: value for name, value in (fields.get("rope_parameters") or {}).items() if name == "rope_theta"}
        fields |= theta | {"attn_implementation": "eager"} | hub
        Path(folder, "config.json").write_text(json.dumps({name: x for name, x in fields.items() if x is not ...}))
        if finish:
            finish(Path(folder))

    return models._once((source, hub), write)


def _edit(folder, change):
    torch.manual_seed(0)
    weights = {name: change(name, weight) for name, weight in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def gemma2():
    config = hf.Gemma2Config(**GEMMA, attn_logit_softcapping=1.0, query_pre_attn_scalar=8)
    return _saved(config, hidden_act="gelu_pytorch_tanh")


def gemma3(**changes):
    return _saved(hf.Gemma3TextConfig(**GEMMA | changes, query_pre_attn_scalar=32))


def gemma4():
    """Its last two layers read the cache of the first two, and its heads have 256 and 512 columns."""
    shared = {"num_hidden_layers": 4, "layer_types": MIXED * 2, "num_kv_shared_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 256, "global_head_dim": 512}
    inputs = {"vocab_size_per_layer_input": 256, "hidden_size_per_layer_input": 32, "initializer_range": 0.03}
    return _saved(hf.Gemma4TextConfig(**GEMMA | shared | heads | inputs))


def olmo3():
    config = hf.Olmo3Config(**SIZES, sliding_window=8, layer_types=MIXED)
    return _saved(config, rope_parameters=..., rope_theta=5e5, rope_scaling=None)


def gpt_oss():
    rope = {"rope_type": "yarn", "rope_theta": 1.5e5, "factor": 4.0, "original_max_position_embeddings": 128}
    rope |= {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2}
    config = hf.GptOssConfig(**SIZES, **experts, head_dim=64, sliding_window=8, layer_types=MIXED, rope_parameters=rope)
    return _saved(config, swiglu_limit=7.0, experts_per_token=2, dtype="bfloat16")


def granite():
    """It has sinks, and unlike gpt-oss it runs in float32. SGLang keeps them in bfloat16."""

    def finish(folder):
        _edit(
            folder,
            lambda name, weight: (3 * torch.randn_like(weight)).bfloat16().float() if "sinks" in name else weight,
        )

    return _saved(
        hf.GraniteSWAConfig(**SIZES, sliding_window=8, layer_types=MIXED, attention_multiplier=0.25), finish=finish
    )


def mistral():
    """SGLang gives its layers no window."""
    return _saved(hf.MistralConfig(**SIZES, sliding_window=8))


def qwen2():
    """The same, for only some layers."""
    return _saved(hf.Qwen2Config(**SIZES, use_sliding_window=True, sliding_window=8, max_window_layers=1))


def cohere2():
    """SGLang gives its layers a window that is one key too wide."""
    config = hf.Cohere2Config(
        **SIZES | {"tie_word_embeddings": True}, sliding_window=8, layer_types=MIXED, logit_scale=1.0
    )
    return _saved(config)


def llama4():
    """Three layers attend within chunks, and the fourth to everything."""
    dense = {
        "num_hidden_layers": 4,
        "intermediate_size_mlp": 128,
        "interleave_moe_layer_step": 8,
        "num_local_experts": 2,
    }
    text = SIZES | dense | {"head_dim": 16, "attention_chunk_size": 8, "use_qk_norm": False}
    widths = ("hidden_size", "vision_output_dim", "projector_input_dim", "projector_output_dim")
    tower = dict.fromkeys(widths, 32) | {"intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = hf.Llama4Config(text_config=text, vision_config=tower | {"image_size": 28}, tie_word_embeddings=False)
    return _saved(config, hf.AutoModelForImageTextToText)


def deepseek():
    """Latent attention at its real sizes: 576 and 512 in the cache, and 192 and 128 for a prompt."""
    latent = {
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "q_lora_rank": 64,
    }
    sizes = {"num_attention_heads": 2, "num_hidden_layers": 2, "first_k_dense_replace": 2, "initializer_range": 0.06}
    config = hf.DeepseekV3Config(**SIZES | latent | sizes, n_routed_experts=16, n_group=4, topk_group=2)
    return _saved(config, topk_method="noaux_tc", scoring_func="sigmoid", moe_layer_freq=1)


def bert():
    sizes = {name: value for name, value in SIZES.items() if name != "num_key_value_heads"}
    return _saved(hf.BertConfig(**sizes), hf.AutoModel, position_embedding_type="absolute")


def _with_processor(folder):
    """Also gives the tower's projection values other than zero."""
    _edit(
        folder,
        lambda name, weight: 0.2 * torch.randn_like(weight) if name.endswith("mm_input_projection_weight") else weight,
    )
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    core.pre_tokenizer, core.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    core.add_special_tokens([*marks.values(), "<eos>"])
    words = hf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", pad_token="<eos>", extra_special_tokens=marks
    )
    images = hf.Gemma3ImageProcessor(size={"height": 56, "width": 56})
    hf.Gemma3Processor(images, words, image_seq_length=16).save_pretrained(folder)


def gemma3_with_images():
    """An image is 16 tokens, which is more than the window."""
    tower = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = hf.Gemma3Config(
        text_config=GEMMA | {"vocab_size": 320, "query_pre_attn_scalar": 32},
        vision_config=tower | {"image_size": 56, "patch_size": 14, "vision_use_head": False},
        mm_tokens_per_image=16,
        boi_token_index=256,
        eoi_token_index=257,
        image_token_index=258,
    )
    return _saved(config, hf.AutoModelForImageTextToText, _with_processor)
