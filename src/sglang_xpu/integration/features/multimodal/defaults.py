"""Images: attention without Intel's wheel, and the position embeddings that the model was trained with."""

from sglang_xpu.integration.core import stand_in
from sglang_xpu.integration.core.feature import Launch


def resolve_arguments(launch: Launch) -> None:
    # Only Qwen3-VL's tower, which is Qwen3.5's too, reads this. Without it, its answers differ from transformers'.
    launch.args.enable_precise_embedding_interpolation = True
    stand_in.refuse_wheel_flags(launch.args, "mm_attention_backend", value="xpu_attn")
    if stand_in.installed() and launch.args.mm_attention_backend is None:
        launch.args.mm_attention_backend = "sdpa"
