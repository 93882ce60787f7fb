"""LoRA on linear layers and embeddings. This feature adds the backend `xpu`, and serves adapters as peft does."""

from sglang_xpu.integration.core.feature import Feature, Launch, Part


def wanted(launch: Launch) -> bool:
    args = launch.args
    return bool(args.enable_lora or (args.enable_lora is None and args.lora_paths))


WORKAROUND = "Without --enable-lora and --lora-paths, the base model is served."

FEATURE = Feature(
    "LoRA",
    wanted,
    WORKAROUND,
    parts={
        "folded_mlp": Part(if_missing="LoRA is served without folding the MLP's activation into it, which is slower"),
    },
    op_families=("lora",),
    sglang_has=("lora",),
)
