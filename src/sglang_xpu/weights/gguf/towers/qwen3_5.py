"""The vision tower of Qwen3.5 to 3.8. The converter splits its patch embedding into a tensor for each frame."""

from sglang_xpu.configuration import Fields
from sglang_xpu.weights.gguf.catalogue import Piece
from sglang_xpu.weights.gguf.towers._encoder import CHANNELS, Encoder, Tower

FRAMES = 2  # in one patch
# The file does not hold the least and the most pixels of an image or a video. These are the published processors'.
IMAGE_PIXELS = {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}
VIDEO_PIXELS = {"shortest_edge": 1 << 12, "longest_edge": 3 << 23}
TOKENS = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
WHOLE_MODELS = {
    "qwen3_5_text": ("Qwen3_5ForConditionalGeneration", "qwen3_5"),
    "qwen3_5_moe_text": ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe"),
}


def _add_weights(tower: Encoder, merged: int, outputs: int) -> None:
    hidden, patch, catalogue = tower.hidden, tower.patch_size, tower.catalogue
    frame = Piece("model.visual.patch_embed.proj.weight", (hidden, CHANNELS, patch, patch))
    catalogue.add_frames("v.patch_embd.weight", "v.patch_embd.weight.1", frame)
    catalogue.add("v.patch_embd.bias", Piece("model.visual.patch_embed.proj.bias", (hidden,)))
    catalogue.add("v.position_embd.weight", Piece("model.visual.pos_embed.weight", (tower.side**2, hidden)))
    for index in range(tower.depth):
        stored, name = f"v.blk.{index}", f"model.visual.blocks.{index}"
        tower.module(f"{stored}.ln1", f"{name}.norm1", hidden)
        tower.module(f"{stored}.attn_qkv", f"{name}.attn.qkv", 3 * hidden, hidden)
        tower.module(f"{stored}.attn_out", f"{name}.attn.proj", hidden, hidden)
        tower.module(f"{stored}.ln2", f"{name}.norm2", hidden)
        tower.module(f"{stored}.ffn_up", f"{name}.mlp.linear_fc1", tower.width, hidden)
        tower.module(f"{stored}.ffn_down", f"{name}.mlp.linear_fc2", hidden, tower.width)
    tower.module("v.post_ln", "model.visual.merger.norm", hidden)
    tower.module("mm.0", "model.visual.merger.linear_fc1", merged, merged)
    tower.module("mm.2", "model.visual.merger.linear_fc2", outputs, merged)


def _describe(tower: Encoder, text: Fields) -> tuple[Fields, dict[str, Fields]]:
    merge = tower.metadata.size("spatial_merge_size", 2)
    _add_weights(tower, tower.hidden * merge**2, text["hidden_size"])
    patches = {"patch_size": tower.patch_size, "temporal_patch_size": FRAMES}
    vision = patches | {
        "depth": tower.depth,
        "hidden_size": tower.hidden,
        "intermediate_size": tower.width,
        "num_heads": tower.heads,
        "hidden_act": "gelu_pytorch_tanh",
        "spatial_merge_size": merge,
        "out_hidden_size": text["hidden_size"],
        "num_position_embeddings": tower.side**2,
        "deepstack_visual_indexes": [],
    }
    architecture, model_type = WHOLE_MODELS[text["model_type"]]
    config: Fields = {"architectures": [architecture], "model_type": model_type, "vision_config": vision}
    config |= {f"{role}_token_id": tower.token(f"<|{word}|>") for role, word in TOKENS.items()}
    shared = patches | tower.normalisation() | {"merge_size": merge, "processor_class": "Qwen3VLProcessor"}
    images = shared | {"image_processor_type": "Qwen2VLImageProcessor", "size": IMAGE_PIXELS}
    videos = shared | {"video_processor_type": "Qwen3VLVideoProcessor", "size": VIDEO_PIXELS}
    return config, {"preprocessor_config.json": images, "video_preprocessor_config.json": videos}


def _rename(name: str) -> str:
    return f"model.language_model.{name.removeprefix('model.')}" if name.startswith("model.") else name


TOWER = Tower("qwen3vl_merger", tuple(WHOLE_MODELS), _describe, _rename)
