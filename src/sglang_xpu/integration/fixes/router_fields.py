"""SGLang reads a router's kind from keys that transformers neither reads nor saves, as it knows each model's router.

Without them SGLang fails on DeepSeek, and drops the bias of MiniMax-M2.
"""

from typing import Any

from sglang_xpu.integration.core.feature import Feature, Launch
from sglang_xpu.integration.core.seam import Seam

BIASED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
# By model type: the values with which SGLang routes as transformers does.
MEANT: dict[str, dict[str, Any]] = {
    "deepseek_v2": {"scoring_func": "softmax", "norm_topk_prob": False, "moe_layer_freq": 1},
    "deepseek_v3": BIASED,
    "glm4_moe_lite": BIASED,
    "minimax_m2": {"scoring_func": "sigmoid", "use_routing_bias": True},
}


def wanted(launch: Launch) -> bool:
    return _is_listed(launch.model.hf_text_config)


def _is_listed(config: Any) -> bool:
    """A class of SGLang's, or one that came with the checkpoint, means what its keys say."""
    return type(config).__module__.startswith("transformers.models.") and config.model_type in MEANT


FEATURE = Feature("routers as transformers defines them", wanted, found_in=("1.0.1",))


def _complete(model_config: Any, *args: Any, **kwargs: Any) -> None:
    if not _is_listed(config := model_config.hf_text_config):
        return
    meant = MEANT[config.model_type]
    if kinds := getattr(config, "mlp_layer_types", None):
        if kinds != sorted(kinds):
            raise ValueError("sglang-xpu cannot serve this model: in mlp_layer_types, a dense layer follows experts.")
        meant = meant | {"first_k_dense_replace": kinds.count("dense")}
    for field, value in meant.items():
        if (saved := getattr(config, field, None)) not in (None, value):
            raise ValueError(
                f"sglang-xpu cannot serve this model: its configuration has {field}={saved!r}, but transformers "
                f"computes {config.model_type} as if it were {value!r}. If transformers is right, set that with "
                "--json-model-override-args. If the model comes with code of its own, add --trust-remote-code."
            )
        setattr(config, field, value)
    if getattr(config, "topk_method", None) == "greedy":
        config.n_group = config.topk_group = 1


def resolve_arguments(launch: Launch) -> None:
    _complete(launch.model)


SEAMS = (
    Seam(
        "sglang.srt.model_loader.loader._initialize_model",
        "model_config, load_config, quant_config",
        "before",
        reason="A checkpoint that transformers wrote lacks the keys from which SGLang builds its routers.",
        until="SGLang's models default to the routers that transformers gives them.",
        hook=_complete,
    ),
)
