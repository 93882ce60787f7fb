"""Gives SGLang the keys that it reads from a configuration, and that transformers 5 has moved or no longer saves."""

from collections.abc import Callable
from typing import Any

from sglang_xpu.integration.core.feature import Feature
from sglang_xpu.integration.core.seam import Seam

FEATURE = Feature("configurations as transformers 5 saves them", found_in=("1.0.1",))

IN_ROPE = ("rope_theta", "partial_rotary_factor")


def _bert(meant: Any) -> dict[str, Any]:
    return {"position_embedding_type": getattr(meant, "position_embedding_type", "absolute")}


def _minimax(meant: Any) -> dict[str, Any]:
    turned = meant.head_dim * meant.rope_parameters.get("partial_rotary_factor", 1)
    return {"use_qk_norm": True, "rotary_dim": getattr(meant, "rotary_dim", int(turned))}


def _interval(meant: Any) -> int:
    """From one layer of full attention to the next."""
    kinds = list(meant.layer_types)
    every = [*kinds, "full_attention"].index("full_attention") + 1
    if [kind == "full_attention" for kind in kinds] != [not (n + 1) % every for n in range(len(kinds))]:
        raise ValueError("sglang-xpu cannot serve this model: SGLang needs layer_types to repeat at one interval.")
    return every


def _hybrid(meant: Any) -> dict[str, Any]:
    return {"full_attention_interval": _interval(meant)}


def _exaone(meant: Any) -> dict[str, Any]:
    return {"sliding_window_pattern": "L" * (_interval(meant) - 1) + "G" if meant.sliding_window else None}


# By type of model: SGLang's keys, from transformers' reading of the file.
OTHERS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "bert": _bert,
    "xlm-roberta": _bert,
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _hybrid),
    "exaone4": _exaone,
    "minimax_m2": _minimax,
    "gemma2": lambda meant: {"hidden_act": meant.hidden_activation},
    "gpt_oss": lambda meant: {"swiglu_limit": getattr(meant, "swiglu_limit", 7.0)},
    "mamba2": lambda meant: {"intermediate_size": int(meant.expand * meant.hidden_size), "rms_norm": True},
    "nemotron_h": lambda meant: {"mamba_n_groups": meant.n_groups},
    "phi": lambda meant: {"n_inner": meant.intermediate_size},
}


def _restore(
    config: Any,
    model: str,
    trust_remote_code: bool,
    revision: str | None = None,
    model_override_args: dict[str, Any] | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    from sglang.srt.hf_transformers.common import get_hf_text_config

    from sglang_xpu.integration.core import meaning

    if (meant := meaning.text_config(config, model, revision, model_override_args)) is None:
        return
    text, rope = get_hf_text_config(config), getattr(meant, "rope_parameters", None) or {}
    text.update({key: rope[key] for key in IN_ROPE if rope.get(key) is not None})
    if others := OTHERS.get(meant.model_type):
        text.update(others(meant))


SEAMS = (
    Seam(
        "sglang.srt.hf_transformers.config.get_config",
        "model, trust_remote_code, revision, model_override_args, model_config_parser, **kwargs",
        "after",
        reason="Where one of these keys is missing, SGLang fails, or silently takes a default of its own.",
        until="SGLang's models read the keys that transformers 5 saves.",
        hook=_restore,
    ),
)
