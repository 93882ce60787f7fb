"""Tiny Qwen3.5 and Qwen2.5-VL checkpoints, and the right answer for a prompt with an image."""

import io

import torch

from tests.harness import models, reference

SPECIAL = ["<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
IDS = {"vision_start_token_id": 252, "vision_end_token_id": 253, "image_token_id": 254, "video_token_id": 255}
PROMPT = "See<|vision_start|><|image_pad|><|vision_end|>What?"
VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}


def _text(layers=2, size=16):
    return models.SIZES | {
        "num_hidden_layers": layers,
        "layer_types": ["linear_attention", "full_attention"] * (layers // 2),
        "full_attention_interval": 2,
        "head_dim": 64,
        "num_attention_heads": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": size,
        "linear_value_head_dim": size,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 100.0,
            "partial_rotary_factor": 0.25,
            "mrope_section": [3, 3, 2],
            "mrope_interleaved": True,
        },
    }


def _write(config, auto_class, finish):
    """transformers starts every head forgetting within a token or two, which would hide a wrong state."""

    def write(folder):
        torch.manual_seed(0)
        network = auto_class.from_config(config)
        for name, weight in network.named_parameters():
            if name.endswith("A_log"):
                weight.data = torch.linspace(-5, -1, len(weight))
            elif "conv1d" in name:
                weight.data = 0.5 * torch.randn_like(weight)
            elif weight.ndim == 1:
                weight.data += 0.1 * torch.randn_like(weight)
        network.save_pretrained(folder)
        finish(folder)

    return models._once((config.to_json_string(), auto_class, finish.__name__), write)


def text_model(**sizes):
    import transformers as hf

    return _write(hf.Qwen3_5TextConfig(**_text(**sizes)), hf.AutoModelForCausalLM, str)


def qwen3_next():
    """Its projections are laid out otherwise, so it does not take the fused step."""
    import transformers as hf

    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
    }  # SGLang reads no other theta here
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = hf.Qwen3NextConfig(**_text() | {"rope_parameters": rope}, **experts, shared_expert_intermediate_size=32)
    return _write(config, hf.AutoModelForCausalLM, str)


def speculating_model(**sizes):
    """With a draft layer. Only three tokens are likely, so even random drafts are often accepted."""
    import transformers as hf
    from safetensors.torch import load_file, save_file

    def add_draft(folder):
        weights = load_file(f"{folder}/model.safetensors")
        head = weights["lm_head.weight"]
        head[:3], head[5], head[6:] = 0, -head[3] - head[4], 0
        weights |= {n.replace("model.layers.1.", "mtp.layers.0."): w.clone() for n, w in weights.items() if ".1." in n}
        hidden = head.shape[1]
        weights |= {
            f"mtp.{n}.weight": torch.zeros(hidden) for n in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        }
        weights["mtp.fc.weight"] = 0.1 * torch.randn(hidden, 2 * hidden)
        save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})

    return _write(hf.Qwen3_5TextConfig(**_text(**sizes)), hf.AutoModelForCausalLM, add_draft)


def _processor(processor_class, video_class, patch):
    def add_processor(folder):
        import tokenizers
        import transformers as hf

        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())[: 256 - len(SPECIAL)]
        tokenizer = hf.Qwen2Tokenizer(vocab={word: index for index, word in enumerate(letters + SPECIAL)}, merges=[])
        tokenizer.add_tokens(SPECIAL, special_tokens=True)
        images = hf.Qwen2VLImageProcessor(patch_size=patch)
        processor_class(image_processor=images, tokenizer=tokenizer, video_processor=video_class()).save_pretrained(
            folder
        )

    return add_processor


def vision_model(**sizes):
    import transformers as hf

    vision = VISION | {"num_position_embeddings": 16, "deepstack_visual_indexes": [], "initializer_range": 0.05}
    config = hf.Qwen3_5Config(text_config=_text(**sizes), vision_config=vision, tie_word_embeddings=False, **IDS)
    return _write(config, hf.AutoModelForImageTextToText, _processor(hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor, 16))


def qwen2_5_vl():
    import transformers as hf

    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    text = models.SIZES | {"rope_parameters": rope, "bos_token_id": 251, "eos_token_id": 251}
    vision = VISION | {"fullatt_block_indexes": [1], "window_size": 56, "initializer_range": 0.05}
    config = hf.Qwen2_5_VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=False, **IDS)
    finish = _processor(hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor, 14)
    return _write(config, hf.AutoModelForImageTextToText, finish)


def _picture(seed, unit):
    """Three by four of the vision tower's tokens, so that nothing resizes it."""
    from PIL import Image

    pixels = torch.randint(256, (3 * unit, 4 * unit, 3), generator=torch.Generator().manual_seed(seed))
    return Image.fromarray(pixels.to(torch.uint8).numpy())


def image_error(engine, model, name=None, adapter=None):
    """For `Engine.call`. The largest logprob error after an image, and how far another image would move them."""
    import transformers as hf

    processor, network = hf.AutoProcessor.from_pretrained(model), reference.load_network(model, adapter)
    pictures = [_picture(seed, 2 * processor.image_processor.patch_size) for seed in (0, 1)]
    pictures[0].save(file := io.BytesIO(), "PNG")
    sampling = {
        "temperature": 0,
        "max_new_tokens": 4,
        "ignore_eos": True,
        "logit_bias": dict.fromkeys(map(str, IDS.values()), -99),
    }
    output = engine.generate(PROMPT, sampling, image_data=file.getvalue(), lora_path=name, return_logprob=True)
    served, tokens, _ = zip(*output["meta_info"]["output_token_logprobs"], strict=True)

    @torch.no_grad()
    def score(picture):
        inputs = processor(text=[PROMPT], images=[picture], return_tensors="pt")
        assert inputs["input_ids"].shape[1] == output["meta_info"]["prompt_tokens"]
        new = torch.tensor([tokens])
        for key, more in ("input_ids", new), ("attention_mask", torch.ones_like(new)), ("mm_token_type_ids", 0 * new):
            inputs[key] = torch.cat([inputs[key], more], 1)
        logits = network(**inputs).logits[0, -len(tokens) - 1 : -1]
        logits[:, list(IDS.values())] -= 99
        return logits.log_softmax(-1)[range(len(tokens)), tokens]

    right, other = map(score, pictures)
    return (torch.tensor(served) - right).abs().max().item(), (other - right).abs().max().item()
