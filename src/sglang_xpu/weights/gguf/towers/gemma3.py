"""The vision tower of Gemma 3, which is SigLIP. The converter adds 1 to the projector's norm."""

from sglang_xpu.configuration import Fields
from sglang_xpu.weights.gguf.architectures._decoder import minus_one
from sglang_xpu.weights.gguf.catalogue import Piece
from sglang_xpu.weights.gguf.towers._encoder import CHANNELS, Encoder, Tower

NAME = "vision_tower.vision_model"
MARKS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}


def _add_weights(tower: Encoder, outputs: int) -> None:
    hidden, patch, add = tower.hidden, tower.patch_size, tower.catalogue.add
    tower.module("v.patch_embd", f"{NAME}.embeddings.patch_embedding", hidden, CHANNELS, patch, patch)
    add("v.position_embd.weight", Piece(f"{NAME}.embeddings.position_embedding.weight", (tower.side**2, hidden)))
    first, second = "ffn_up", "ffn_down"
    if tower.catalogue.entry("v.blk.0.ffn_up.bias").shape != (tower.width,):  # older converters swapped the names
        first, second = second, first
    for index in range(tower.depth):
        stored, name = f"v.blk.{index}", f"{NAME}.encoder.layers.{index}"
        for part in "q", "k", "v", "out":
            tower.module(f"{stored}.attn_{part}", f"{name}.self_attn.{part}_proj", hidden, hidden)
        tower.module(f"{stored}.ln1", f"{name}.layer_norm1", hidden)
        tower.module(f"{stored}.ln2", f"{name}.layer_norm2", hidden)
        tower.module(f"{stored}.{first}", f"{name}.mlp.fc1", tower.width, hidden)
        tower.module(f"{stored}.{second}", f"{name}.mlp.fc2", hidden, tower.width)
    tower.module("v.post_ln", f"{NAME}.post_layernorm", hidden)
    add("mm.soft_emb_norm.weight", Piece("multi_modal_projector.mm_soft_emb_norm.weight", (hidden,), undo=minus_one))
    add("mm.input_projection.weight", Piece("multi_modal_projector.mm_input_projection_weight", (hidden, outputs)))


def _describe(tower: Encoder, text: Fields) -> tuple[Fields, dict[str, Fields]]:
    _add_weights(tower, text["hidden_size"])
    image_tokens = (tower.side // tower.metadata.size("projector.scale_factor", 4)) ** 2
    vision = {
        "model_type": "siglip_vision_model",
        "num_hidden_layers": tower.depth,
        "hidden_size": tower.hidden,
        "intermediate_size": tower.width,
        "num_attention_heads": tower.heads,
        "image_size": tower.image_size,
        "patch_size": tower.patch_size,
        "layer_norm_eps": tower.metadata.positive("attention.layer_norm_epsilon"),
        "vision_use_head": False,
    }
    # Many files lack the image token, which has no embedding. The tokenizer then adds it after the last token.
    has_image_token = MARKS["image_token"] in tower.tokens
    config = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "vision_config": vision,
        "mm_tokens_per_image": image_tokens,
        "boi_token_index": tower.token(MARKS["boi_token"]),
        "eoi_token_index": tower.token(MARKS["eoi_token"]),
        "image_token_index": tower.token(MARKS["image_token"]) if has_image_token else len(tower.tokens),
    }
    processor = {"processor_class": "Gemma3Processor", "image_seq_length": image_tokens}
    size = {"height": tower.image_size, "width": tower.image_size}
    images = processor | tower.normalisation() | {"image_processor_type": "Gemma3ImageProcessor", "size": size}
    files = {"processor_config.json": processor, "preprocessor_config.json": images}
    return config, files | {"tokenizer_config.json": {"extra_special_tokens": MARKS}}


TOWER = Tower("gemma3", ("gemma3_text",), _describe, lambda name: f"language_model.{name}")
