"""Tiny models that each hold their projections in a way of their own."""

import tokenizers
import transformers as hf

from tests.engine.attention_models import GEMMA, SIZES, _saved

TIED = SIZES | {"tie_word_embeddings": True}


def gemma4_keys_as_values():
    """Its full-attention layer has no v_proj."""
    shared = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 32}
    inputs = {"vocab_size_per_layer_input": 256, "hidden_size_per_layer_input": 0}
    return _saved(hf.Gemma4TextConfig(**GEMMA | shared | inputs))


def smollm3():
    """SGLang serves it through transformers' code."""
    return _saved(hf.SmolLM3Config(**SIZES, no_rope_layers=[1, 0]))


def mistral3():
    """Its tower has layers of the same numbers, with modules of the same names."""
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = hf.Mistral3Config(
        text_config=SIZES | {"model_type": "mistral", "head_dim": 16, "sliding_window": None},
        vision_config=tower | {"model_type": "pixtral", "head_dim": 32, "image_size": 56, "patch_size": 14},
        image_token_index=255,
        tie_word_embeddings=False,
    )
    return _saved(config, hf.AutoModelForImageTextToText, _with_processor)


def _with_processor(folder):
    marks = {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"}
    names = [*(f"w{token}" for token in range(253)), *reversed(marks.values())]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({name: token for token, name in enumerate(names)}, "w0"))
    words = hf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="w2", pad_token="w0", extra_special_tokens=marks
    )
    hf.PixtralProcessor(hf.PixtralImageProcessor(), words, patch_size=14, spatial_merge_size=2).save_pretrained(folder)


def lfm2():
    """Its MLP is not fused, and its convolution's in_proj has three slices."""
    return _saved(hf.Lfm2Config(**TIED, layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False))


def deepseek_lite():
    """Latent attention whose queries have no bottleneck."""
    latent = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    sizes = {"num_attention_heads": 2, "first_k_dense_replace": 2, "initializer_range": 0.06, "q_lora_rank": None}
    config = hf.DeepseekV3Config(**SIZES | latent | sizes, n_routed_experts=16, n_group=4, topk_group=2)
    return _saved(config, topk_method="noaux_tc", scoring_func="sigmoid", moe_layer_freq=1)


def phi2():
    return _saved(
        hf.PhiConfig(**SIZES | {"num_key_value_heads": 4, "intermediate_size": 256}), partial_rotary_factor=0.5
    )


def phi3():
    """transformers fuses its projections too."""
    return _saved(hf.Phi3Config(**SIZES, original_max_position_embeddings=512))


def granite_shared():
    experts = {"num_local_experts": 4, "intermediate_size": 32, "shared_intermediate_size": 64}
    return _saved(hf.GraniteMoeSharedConfig(**SIZES | experts, attention_multiplier=0.25))


def gpt2():
    return _saved(hf.GPT2Config(vocab_size=256, n_embd=64, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=2))
