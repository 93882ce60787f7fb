"""Serves quantised checkpoints, and quantises 16-bit ones as they load."""

from sglang_xpu.integration.core.feature import Feature, Launch, Part


def wanted(launch: Launch) -> bool:
    return bool(launch.model.quantization)


FEATURE = Feature(
    "quantised weights",
    wanted,
    op_families=("quant", "embedding"),
    sglang_has=("quant",),
    parts={
        "token_map": Part(
            wanted=lambda launch: bool(launch.args.speculative_token_map),
            if_missing="a draft with a token map holds its head in 16 bits",
        )
    },
)
