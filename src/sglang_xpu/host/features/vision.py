"""Images: attention without Intel's wheel, and the position embeddings that the model was trained with."""

from typing import Any

from sglang_xpu.host import stand_in


def resolve_arguments(server_args: Any) -> None:
    # Only Qwen3-VL's tower, which is Qwen3.5's too, reads this. Without it, its answers differ from transformers'.
    server_args.enable_precise_embedding_interpolation = True
    if not stand_in.installed():
        return
    if server_args.mm_attention_backend == "xpu_attn":
        raise ValueError(
            f"--mm-attention-backend xpu_attn needs sgl_kernel. Leave the flag out, or {stand_in.WAY_OUT}."
        )
    if server_args.mm_attention_backend is None:
        server_args.mm_attention_backend = "sdpa"
