"""Writes an H3 checkpoint with random weights. It is 1.3 GB: SGLang fixes the audio VAE's and video encoder's sizes."""

import json

import torch
import transformers
from safetensors.torch import save_file
from sglang.multimodal_gen.configs.models.vaes.minimax_h3_audio import MiniMaxH3AudioVAEConfig
from sglang.multimodal_gen.configs.models.vaes.minimax_h3_video import MiniMaxH3VideoVAEConfig
from sglang.multimodal_gen.runtime.models.vaes.minimax_h3 import MiniMaxH3AudioVAE, MiniMaxH3VideoVAE
from tokenizers.pre_tokenizers import ByteLevel

from tests.engine.diffusion import tiny

ENCODER_WIDTH, TEXT_WIDTH = 64, 5120
MARKS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]


def write(root):
    torch.manual_seed(0)
    _write_text_parts(root)
    _write_vaes(root)
    dit = tiny.reference(text_dim=TEXT_WIDTH)
    config = dict(dit.config, _class_name=type(dit).__name__, **tiny.ADALN)
    _save(root / "transformer", config, dit, "diffusion_pytorch_model.safetensors")
    release = dict(schema_version=1, partition="fl2va", tasks=["t2va"], sigma_shift_scales=dict(video=12, audio=3))
    index = {
        "_class_name": "MiniMaxH3Pipeline",
        "_diffusers_version": "0.43.0",
        "_minimax_h3": release,
        "processor": ["transformers", "Qwen3VLProcessor"],
        "tokenizer": ["transformers", "Qwen2Tokenizer"],
        "text_encoder": ["transformers", "Qwen3VLForConditionalGeneration"],
        "transformer": ["diffusers", type(dit).__name__],
        "video_vae": ["diffusers", "MiniMaxH3VideoVAE"],
        "audio_vae": ["diffusers", "MiniMaxH3AudioVAE"],
    }
    (root / "model_index.json").write_text(json.dumps(index))


def _save(folder, config, model, name="model.safetensors"):
    (folder / name).parent.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({key: value.contiguous() for key, value in model.state_dict().items()}, folder / name)


def _write_text_parts(root):
    vocabulary = {token: index for index, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>", *MARKS])}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], extra_special_tokens=MARKS)
    tokenizer.save_pretrained(root / "tokenizer")
    images, videos = transformers.Qwen2VLImageProcessor(patch_size=16), transformers.Qwen3VLVideoProcessor()
    transformers.Qwen3VLProcessor(images, tokenizer, videos).save_pretrained(root / "processor")

    rope = dict(rope_type="default", rope_theta=5e6, mrope_section=[24, 20, 20], mrope_interleaved=True)
    roles = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    config = transformers.Qwen3VLConfig(
        text_config=dict(
            vocab_size=320, hidden_size=ENCODER_WIDTH, intermediate_size=128, num_hidden_layers=2,
            num_attention_heads=4, num_key_value_heads=2, head_dim=128, rope_parameters=rope,
        ),
        vision_config=dict(
            depth=2, hidden_size=144, num_heads=2, intermediate_size=64, out_hidden_size=ENCODER_WIDTH,
            deepstack_visual_indexes=[0],
        ),
        architectures=["Qwen3VLForConditionalGeneration"],
        **{role: vocabulary[mark] for role, mark in zip(roles, MARKS, strict=True)},
    )  # fmt: skip
    _save(root / "text_encoder", config.to_dict(), transformers.Qwen3VLForConditionalGeneration(config).bfloat16())

    # An encoder narrower than the real one needs this projection.
    projection = {"W": torch.randn(ENCODER_WIDTH, TEXT_WIDTH)}
    for side, width in ("in", ENCODER_WIDTH), ("out", TEXT_WIDTH):
        projection |= {f"mean_{side}": torch.zeros(width), f"std_{side}": torch.ones(width)}
    (root / "projection").mkdir()
    save_file(projection, root / "projection" / "model.safetensors", metadata={"tap": "2"})


def _write_vaes(root):
    def described(model, channels):
        return dict(_class_name=type(model).__name__, latents_mean=[0.0] * channels, latents_std=[1.0] * channels)

    config = MiniMaxH3VideoVAEConfig()
    decoder = config.arch_config.vit_decoder_kwargs
    decoder.update(heads=2, num_layers=2)
    video, audio = MiniMaxH3VideoVAE(config), MiniMaxH3AudioVAE(MiniMaxH3AudioVAEConfig())
    _save(root / "video_vae", described(video, 24) | {"vit_decoder_kwargs": decoder}, video, "source/model.safetensors")
    (root / "video_vae" / "model.safetensors").symlink_to("source/model.safetensors")  # SGLang looks in both places
    _save(root / "audio_vae", described(audio, 32), audio)
