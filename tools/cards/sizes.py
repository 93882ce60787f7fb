"""Well-known models at their published sizes. A test holds each to the number of weights that its makers give."""

from typing import Any

from tools.models.common import GEMMA3, LLAMA3, MROPE_3_5, QWEN3_MOE, Recipe, heads

TIED = {"tie_word_embeddings": True}
QWEN = {"vocab_size": 151936, "max_position_embeddings": 40960}
SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
SIGLIP |= {"image_size": 896, "patch_size": 14, "vision_use_head": False}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["*.self_attn", "*.mlp.router", "lm_head"]}


def deep(layers: int, intermediate: int, **more: Any) -> dict[str, Any]:
    return {"num_hidden_layers": layers, "intermediate_size": intermediate} | more


def llama(sizes: dict[str, Any]) -> Recipe:
    return Recipe("llama", sizes | LLAMA3 | {"vocab_size": 128256, "max_position_embeddings": 131072})


def gemma3(sizes: dict[str, Any]) -> Recipe:
    return Recipe("gemma3", {"text_config": GEMMA3 | sizes, "vision_config": SIGLIP}, "Gemma3ForConditionalGeneration")


def qwen3_5(kind: str, architecture: str, text: dict[str, Any]) -> Recipe:
    tower = {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": []}
    fields = {"text_config": text | MROPE_3_5 | {"max_position_embeddings": 262144}, "vision_config": tower}
    return Recipe(kind, fields, f"{architecture}ForConditionalGeneration")


MODELS = {
    "Llama 3.2 3B": llama(heads(3072, 24, 8, 128) | deep(28, 8192) | TIED),
    "Qwen3 4B": Recipe("qwen3", heads(2560, 32, 8, 128) | deep(36, 9728) | QWEN | TIED),
    "Llama 3.1 8B": llama(heads(4096, 32, 8) | deep(32, 14336)),
    "Qwen3 8B": Recipe("qwen3", heads(4096, 32, 8, 128) | deep(36, 12288) | QWEN),
    "Qwen3.5 9B": qwen3_5("qwen3_5", "Qwen3_5", {"hidden_size": 4096}),
    "Gemma 3 12B": gemma3(heads(3840, 16, 8, 256) | deep(48, 15360)),
    "Qwen3 14B": Recipe("qwen3", heads(5120, 40, 8, 128) | deep(40, 17408) | QWEN),
    "gpt-oss 20B": Recipe("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32, "quantization_config": MXFP4}),
    "Mistral Small 24B": Recipe(
        "mistral", heads(5120, 32, 8, 128) | deep(40, 32768, vocab_size=131072, sliding_window=None)
    ),
    "Gemma 3 27B": gemma3(heads(5376, 32, 16, 128) | deep(62, 21504)),
    "Qwen3.5 27B": qwen3_5("qwen3_5", "Qwen3_5", heads(5120, 24, 4, 256) | deep(64, 17408, linear_num_value_heads=48)),
    "Qwen3 30B-A3B": Recipe("qwen3_moe", QWEN3_MOE | deep(48, 6144) | QWEN),
    "Qwen3 32B": Recipe("qwen3", heads(5120, 64, 8, 128) | deep(64, 25600) | QWEN),
    "Qwen3.5 35B-A3B": qwen3_5("qwen3_5_moe", "Qwen3_5Moe", {"hidden_size": 2048}),
    "Llama 3.3 70B": llama(heads(8192, 64, 8) | deep(80, 28672)),
}
